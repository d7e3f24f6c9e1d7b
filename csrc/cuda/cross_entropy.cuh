// What the two passes of the cross-entropy share.
#pragma once

#include "cuda/kernels.h"
#include "cuda/logits.cuh"

namespace pyutils::cuda {

template <class V>
PYUTILS_DEVICE V class_weight(const CrossEntropyInput& args, int64_t of_class) {
  return args.class_weight ? static_cast<const V*>(args.class_weight)[of_class] : 1;
}

template <class V>
struct Weight {
  V value;
  bool is_smoothed;  // false for a class that `skip_masked` leaves out

  PYUTILS_DEVICE V in_smoothing() const { return is_smoothed ? value : 0; }
};

// The weights of a span's classes.
template <class V>
struct ClassWeights {
  PYUTILS_DEVICE ClassWeights(const CrossEntropyInput& args, const Span& span,
                              bool is_enabled = true)
      : values(is_enabled && args.class_weight
                   ? static_cast<const V*>(args.class_weight) + span.first
                   : nullptr),
        skip_masked(is_enabled && args.skip_masked) {}

  // Calls use(weight), where weight(k) is the Weight of a batch's k-th class. The usual case gets a
  // copy of that code in which all are constants.
  template <class Indices, class Stored, class Use>
  PYUTILS_DEVICE void of_batch(const Indices& indices, const Stored& stored, Use use) const {
    if (!values && !skip_masked) return use([](int) { return Weight<V>{1, true}; });
    use([&](int k) {
      return Weight<V>{values ? indices.pick(values, k) : 1,
                       !(skip_masked && is_masked(stored[k]))};
    });
  }

  const V* values;
  bool skip_masked;
};

// Whether logits of type T and probabilities of type Q can be read in packs together.
template <class T, class Q>
bool probabilities_line_up(const CrossEntropyInput& args) {
  return args.strides.classes == 1 && args.probability_strides.classes == 1 &&
         packs_line_up<kLanesOf<T, Q>, T, Q>(args, args.logits, args.strides, args.probabilities,
                                             args.probability_strides);
}

}  // namespace pyutils::cuda
