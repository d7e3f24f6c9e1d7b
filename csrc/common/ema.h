#pragma once

#include <cstdint>

#include "common/dtype.h"
#include "common/scalar.h"

namespace pyutils {

inline constexpr int kMaxDecays = 16;

// Two dense runs of `count` elements, perhaps none, each aligned to its element size.
// Either both dtypes are floating, in any mix, or both are Byte and the source is copied.
struct EmaPair {
  void* average;
  const void* source;
  int64_t count;
  DType average_dtype;
  DType source_dtype;
  uint8_t decay_index = 0;

  bool operator==(const EmaPair&) const = default;
};

struct EmaArgs {
  const EmaPair* pairs;  // in host memory; no average overlaps another
  int64_t pair_count;
  double decays[kMaxDecays];
  const double* device_decays;  // if set, replaces `decays`; in the memory of the tensors' device
};

// Whether one read of the source can serve both pairs. Kernels do that for neighbours in the list.
inline bool share_source(const EmaPair& a, const EmaPair& b) {
  return a.source == b.source && a.count == b.count && a.source_dtype == b.source_dtype &&
         a.average_dtype == b.average_dtype && a.average_dtype != DType::Byte;
}

// `weight` is 1 - decay, subtracted in double: a float cannot hold 0.9999 well enough.
template <class V>
PYUTILS_INLINE V ema_step(V average, V source, V weight) {
  // The equality keeps infinities, whose difference is NaN, and makes a weight of 1 an exact copy.
  const V moved = average + weight * (source - average);
  return where((average == source) | (weight == V(1)), source, moved);
}

}  // namespace pyutils
