// Decides whether tensors can go to the EMA kernel as they are, for both paths into it.
#pragma once

#include <optional>
#include <span>

#include "common/ema.h"

namespace pyutils {

struct EmaOperand {
  void* data;
  std::span<const int64_t> sizes;
  std::span<const int64_t> strides;
  DType dtype;    // of the real part if complex; Byte for integers and bools
  int64_t parts;  // values of `dtype` in each element
};

// True if the elements fill a block of memory, in any order of dimensions.
bool is_dense(const EmaOperand& operand);

// Empty unless the two have one shape and one dense layout. The caller vouches for the dtypes.
std::optional<EmaPair> pair_up(const EmaOperand& average, const EmaOperand& source);

// True if an average shares memory with anything but the very same elements of its own source.
bool has_overlap(std::span<const EmaPair> pairs);

}  // namespace pyutils
