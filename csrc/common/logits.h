// What the kernels over rows of logits share: where the rows lie, and the softcap.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/dtype.h"
#include "common/scalar.h"

namespace pyutils {

// Strides, in elements, of an (outer, inner, classes) tensor. They may be anything, 0 included.
struct RowStrides {
  int64_t outer;
  int64_t inner;
  int64_t classes;
};

// In the structs that extend this one, arrays marked "acc" are contiguous, and hold doubles for
// Float64 logits and floats otherwise.
struct Logits {
  const void* logits;
  DType dtype;
  int64_t rows;     // outer * inner, perhaps 0
  int64_t inner;    // at least 1
  int64_t classes;  // at least 1
  RowStrides strides;
  double softcap;  // 0 for none
  void* scratch;   // for a forward pass on CUDA: acc [scratch_size()], or null where that is 0

  PYUTILS_INLINE int64_t row_offset(int64_t row, const RowStrides& of) const {
    return row < inner ? row * of.inner : row / inner * of.outer + row % inner * of.inner;
  }
};

// On CUDA, a few wide rows are cut into parts so that they fill the device, and no part outgrows
// 32-bit indices. Each part leaves a summary of up to kPartValues values in the scratch space.
inline constexpr int64_t kPartValues = 8;

inline int64_t row_parts(int64_t rows, int64_t classes) {
  return std::max(std::min(classes / 8192, 512 / std::max<int64_t>(rows, 1)),
                  ceil_div(classes, int64_t{1} << 30));
}

inline int64_t scratch_size(int64_t rows, int64_t classes) {
  const int64_t parts = row_parts(rows, classes);
  return parts > 1 ? rows * parts * kPartValues : 0;
}

// `Args` is Logits with an ignore_index.
template <class Args>
PYUTILS_INLINE bool is_valid_target(const Args& args, int64_t target) {
  return ((target >= 0) & (target < args.classes)) | (target == args.ignore_index);
}

template <class V>
struct CappedLogit {
  V value;
  V slope;
};

template <class V>
PYUTILS_INLINE CappedLogit<V> apply_softcap(V logit, V cap, V inverse_cap) {
  const V unit = tanh(logit * inverse_cap);
  return {cap * unit, V(1) - unit * unit};
}

// The same slope, from the logit after the softcap.
template <class V>
PYUTILS_INLINE V softcap_slope(V capped, V cap, V inverse_cap) {
  return ((cap - capped) * inverse_cap) * ((cap + capped) * inverse_cap);
}

// log(total) for a sum of exp(x - max), given its excess over the 1 that the largest class adds.
// A total of 0, from a row of -inf, has no softmax.
template <class V>
PYUTILS_INLINE V log_of_total(V total, V excess) {
  return where(total > V(0), log1p(excess), V(kNaN<float>));
}

}  // namespace pyutils
