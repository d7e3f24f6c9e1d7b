// Reading 16-bit logits leaves 22 instructions for each, and expf and tanhf would take them all.
// So they get versions built from the hardware's approximations. Wider logits use the library's.
#pragma once

#include "common/logits.h"
#include "cuda/launch.cuh"

namespace pyutils::cuda {

inline constexpr double kLog2E = 1.4426950408889634;

PYUTILS_DEVICE float quick_exp2(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return std::exp2(x);
#endif
}

PYUTILS_DEVICE float quick_log2(float x) {
#ifdef __CUDA_ARCH__
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return std::log2(x);
#endif
}

PYUTILS_DEVICE float quick_reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / x;
#endif
}

// exp(x), in a forward pass over logits of type T. The product's rounding costs a relative
// 1e-7 |x| at most, far less than their own did.
template <class T, class V>
PYUTILS_DEVICE V softmax_term(V x) {
  if constexpr (sizeof(T) > 2) {
    return exp(x);
  } else {
    return quick_exp2(x * static_cast<float>(kLog2E));
  }
}

// The softcap of logits of type T, with its constants worked out on the host.
template <class T>
class Softcap {
 public:
  using V = Accumulator<T>;

  explicit Softcap(double softcap)
      : cap(softcap),
        inverse_cap(softcap == 0 ? 0 : 1 / softcap),
        to_exponent(softcap == 0 ? 0 : 2 * kLog2E / softcap) {}

  PYUTILS_DEVICE bool is_on() const { return cap != 0; }

  PYUTILS_DEVICE V operator()(V logit) const { return with_slope(logit).value; }

  PYUTILS_DEVICE V slope(V capped) const { return softcap_slope(capped, cap, inverse_cap); }

  // Both passes must get the same bits, or a low temperature would magnify their difference.
  PYUTILS_DEVICE CappedLogit<V> with_slope(V logit) const {
    if constexpr (sizeof(T) > 2) {
      const CappedLogit<V> capped = apply_softcap(logit, cap, inverse_cap);
      return {capped.value + 0, capped.slope};  // rounded here, not fused with whatever comes next
    } else {
      const float value = quickly(logit);
      return {value, slope(value)};
    }
  }

 private:
  // tanh(u) is 1 - 2 / (exp(2 u) + 1). That cancels below u = 0.38, where a minimax polynomial for
  // tanh(u) / u takes over. `exponent` is 2 u in base 2.
  PYUTILS_DEVICE float quickly(float logit) const {
    const float exponent = logit * to_exponent;
    const float far = std::fma(quick_reciprocal(quick_exp2(exponent) + 1), -2 * cap, cap);
    const float square = exponent * exponent;
    const float ratio =
        1 + square * (-4.003643e-2f + square * (1.916927e-3f + square * -8.372873e-5f));
    return std::fabs(exponent) < 1.1f ? logit * ratio : far;
  }

  V cap;
  V inverse_cap;
  V to_exponent;
};

}  // namespace pyutils::cuda
