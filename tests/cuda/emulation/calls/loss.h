// What the calls on rows of logits share.
#pragma once

#include <cstdlib>
#include <cstring>

#include "cuda/kernels.h"
#include "request.h"

namespace emulation {

inline void read_strides(pyutils::RowStrides& strides) {
  read(strides.outer, strides.inner, strides.classes);
}

inline void read_logits(pyutils::Logits& args) {
  read(args.logits, args.dtype, args.rows, args.inner, args.classes);
  read_strides(args.strides);
  read(args.softcap);
}

// No more than the ops give, and full of NaN.
inline void allocate_scratch(pyutils::Logits& args) {
  const size_t bytes = pyutils::scratch_size(args.rows, args.classes) *
                       (args.dtype == pyutils::DType::Float64 ? sizeof(double) : sizeof(float));
  if (bytes > 0) args.scratch = std::memset(std::malloc(bytes), 0xff, bytes);
}

inline void read_input(pyutils::CrossEntropyInput& args) {
  read_logits(args);
  read(args.target, args.probabilities, args.probability_dtype);
  read_strides(args.probability_strides);
  read(args.class_weight, args.skip_masked);
}

inline void read_input(pyutils::TokenStatsInput& args) {
  read_logits(args);
  read(args.target, args.targets_per_row, args.ignore_index, args.inverse_temperature);
}

inline void read_input(pyutils::DistillationInput& args) {
  read_logits(args);
  read_logits(args.teacher);
  read(args.beta, args.inverse_temperature, args.teacher_inverse_temperature);
}

}  // namespace emulation
