#pragma once

#include "cuda/kernels.h"
#include "request.h"

namespace emulation {

inline void read_input(pyutils::CrossEntropyInput& args) {
  read(args.logits, args.dtype, args.rows, args.inner, args.classes, args.strides.outer,
       args.strides.inner, args.strides.classes, args.target, args.class_weight, args.softcap);
}

}  // namespace emulation
