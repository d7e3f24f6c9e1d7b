// What every pass does to a batch of logits before its own maths, or after it.
#pragma once

#include "cuda/quick_math.cuh"
#include "cuda/rows.cuh"

namespace pyutils::cuda {

// A batch after any softcap, for a forward pass.
template <class T, int Count>
struct Capped {
  template <class Stored>
  PYUTILS_DEVICE Capped(const Stored& stored, const Softcap<T>& softcap, bool is_on) {
#pragma unroll
    for (int k = 0; k < Count; ++k) values[k] = stored[k];
    if (!is_on) return;
#pragma unroll
    for (auto& value : values) value = softcap(value);
  }

  Accumulator<T> values[Count];
};

// The larger of a running maximum and a stored logit after any softcap. That keeps the logits in
// order, so a batch's largest can be found while they are packed.
template <class T, class V>
PYUTILS_DEVICE V running_max(V max, V stored, const Softcap<T>& softcap, bool is_on) {
  return std::fmax(max, is_on ? softcap(stored) : stored);
}

// Writes gradient(k, logit), which is with respect to the logit after any softcap, for a batch.
template <class T, Access A, class Indices, class Stored, class Gradient>
PYUTILS_DEVICE void write_gradient(const ArrayView<T, A>& grad, const Indices& indices,
                                   const Stored& stored, const Softcap<T>& softcap,
                                   Gradient gradient) {
  Accumulator<T> values[Indices::kCount];
  if (softcap.is_on()) {
#pragma unroll
    for (int k = 0; k < Indices::kCount; ++k) {
      const auto capped = softcap.with_slope(stored[k]);
      values[k] = gradient(k, capped.value) * capped.slope;
    }
  } else {
#pragma unroll
    for (int k = 0; k < Indices::kCount; ++k) values[k] = gradient(k, stored[k]);
  }
  grad.write(indices, values);
}

}  // namespace pyutils::cuda
