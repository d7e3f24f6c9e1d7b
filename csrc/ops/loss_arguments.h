// Fills in the loss kernels' arguments, for the ops and for the direct bindings alike.
#pragma once

#include <algorithm>

#include "common/cross_entropy.h"

namespace pyutils {

// These two are for 2-D and 3-D tensors whose last dimension holds some classes.
inline RowStrides row_strides(const int64_t* strides, int64_t dims) {
  return {dims == 3 ? strides[0] : 0, strides[dims - 2], strides[dims - 1]};
}

inline Logits describe_logits(const void* data, DType dtype, const int64_t* sizes,
                              const int64_t* strides, int64_t dims, double softcap) {
  Logits logits{};
  logits.logits = data;
  logits.dtype = dtype;
  logits.rows = (dims == 3 ? sizes[0] : 1) * sizes[dims - 2];
  logits.inner = std::max<int64_t>(sizes[dims - 2], 1);
  logits.classes = sizes[dims - 1];
  logits.strides = row_strides(strides, dims);
  logits.softcap = softcap;
  return logits;
}

inline bool suits_as_probabilities(DType dtype, const Logits& args) {
  return dtype == args.dtype || (dtype == DType::Float32 && args.dtype != DType::Float64);
}

// Call once the logits are described.
inline void set_options(CrossEntropyForward& args, int64_t ignore_index, int64_t reduction,
                        double smoothing, double z_loss) {
  args.ignore_index = ignore_index;
  args.reduction = static_cast<Reduction>(reduction);
  args.smoothing = smoothing;
  args.smoothing_per_class = smoothing / static_cast<double>(args.classes);
  args.z_loss = z_loss;
}

}  // namespace pyutils
