// Neighbouring elements that move with one instruction, and their conversion for arithmetic.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <tuple>

#include "common/dtype.h"
#include "cuda/launch.cuh"

namespace pyutils::cuda {

inline constexpr int kPackBytes = 16;

// The elements in a pack of the widest of these types.
template <class... T>
inline constexpr int kLanesOf = kPackBytes / std::max({sizeof(T)...});

// dispatch_floating for device code, which cannot throw.
template <class Body>
PYUTILS_DEVICE void with_storage_type(DType dtype, Body body) {
  if (dtype == DType::Float32) return body(float{});
  if (dtype == DType::BFloat16) return body(BFloat16{});
  if (dtype == DType::Float16) return body(Float16{});
  body(double{});
}

// The number of elements before the first at which a pack can start.
template <int Lanes, class T>
PYUTILS_DEVICE int head_length(const T* data) {
  return (0 - reinterpret_cast<uintptr_t>(data) / sizeof(T)) % Lanes;
}

template <int Bytes>
using Word = std::tuple_element_t<(Bytes > 1) + (Bytes > 2) + (Bytes > 4) + (Bytes > 8),
                                  std::tuple<uint8_t, uint16_t, uint32_t, uint2, uint4>>;

template <class V, class T>
PYUTILS_DEVICE V widen(T value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return __uint_as_float(static_cast<uint32_t>(value.bits) << 16);
  } else if constexpr (std::is_same_v<T, Float16>) {
    return __half2float(__half_raw{value.bits});
  } else {
    return value;
  }
}

template <class T, class V>
PYUTILS_DEVICE T narrow(V value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {__nv_bfloat16_raw(__float2bfloat16_rn(static_cast<float>(value))).x};
  } else if constexpr (std::is_same_v<T, Float16>) {
    return {__half_raw(__float2half_rn(static_cast<float>(value))).x};
  } else {
    return static_cast<T>(value);
  }
}

// Kept as one word until it is used: taking it apart would make the thread wait for its load.
template <class T, int Lanes>
struct Pack {
  static constexpr int kLanes = Lanes;
  Word<Lanes * sizeof(T)> word;

  template <class V>
  PYUTILS_DEVICE V at(int lane) const {
    if constexpr (std::is_same_v<T, BFloat16> && Lanes > 1) {
      // Spelled out, since the compiler would take two instructions for a pair's upper half.
      uint32_t pairs[Lanes / 2];
      memcpy(pairs, &word, sizeof(word));
      return __uint_as_float(lane % 2 ? pairs[lane / 2] & 0xffff0000 : pairs[lane / 2] << 16);
    } else {
      T stored[Lanes];
      memcpy(stored, &word, sizeof(word));
      return widen<V>(stored[lane]);
    }
  }
};

// From sm_80 on, one instruction compares a pair of 16-bit values.
template <class T, int Lanes>
inline constexpr bool kComparesPairs =
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
    false;
#else
    sizeof(T) == 2 && Lanes > 1;
#endif

// The largest element of some packs. NaNs are passed over, unless there is nothing else.
template <class V, int Count, class T, int Lanes>
PYUTILS_DEVICE V max_of(const Pack<T, Lanes>* packs) {
  if constexpr (kComparesPairs<T, Lanes>) {
    using Pair = std::conditional_t<std::is_same_v<T, BFloat16>, __nv_bfloat162, __half2>;
    Pair pairs[Count * Lanes / 2];
    memcpy(static_cast<void*>(pairs), packs, sizeof(pairs));
#pragma unroll
    for (int k = 1; k < Count * Lanes / 2; ++k) pairs[0] = __hmax2(pairs[0], pairs[k]);
    Pack<T, 2> pair;
    memcpy(&pair.word, pairs, sizeof(Pair));
    return std::fmax(pair.template at<V>(0), pair.template at<V>(1));
  } else {
    V max = packs[0].template at<V>(0);
#pragma unroll
    for (int k = 1; k < Count * Lanes; ++k) {
      max = std::fmax(max, packs[k / Lanes].template at<V>(k % Lanes));
    }
    return max;
  }
}

// The pack that starts at any element. It reads the two aligned ones from which that is made.
template <int Lanes, class T>
PYUTILS_DEVICE Pack<T, Lanes> load_unaligned(const T* from) {
  static_assert(Lanes * sizeof(T) == sizeof(uint4));
  const uint32_t skew = reinterpret_cast<uintptr_t>(from) % sizeof(uint4);
  const uint4* aligned = reinterpret_cast<const uint4*>(reinterpret_cast<const char*>(from) - skew);
  const uint4 low = aligned[0], high = aligned[1];
  // Shifted by 8, 4 and 2 bytes in turn, since registers cannot be indexed.
  uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int k = 0; k < 6; ++k) words[k] = skew & 8 ? words[k + 2] : words[k];
#pragma unroll
  for (int k = 0; k < 5; ++k) words[k] = skew & 4 ? words[k + 1] : words[k];
  if constexpr (sizeof(T) == 2) {
#pragma unroll
    for (int k = 0; k < 4; ++k) words[k] = __funnelshift_r(words[k], words[k + 1], skew % 4 * 8);
  }
  return {{words[0], words[1], words[2], words[3]}};
}

// The addresses below must be multiples of the pack's size.
template <int Lanes, class T>
PYUTILS_DEVICE Pack<T, Lanes> load(const T* from) {
  return {*reinterpret_cast<const Word<Lanes * sizeof(T)>*>(from)};
}

template <class T, int Lanes>
PYUTILS_DEVICE void store(T* to, Pack<T, Lanes> pack) {
  // An ordinary store, but one that the compiler cannot split up, as it does an assignment.
  __stwb(reinterpret_cast<Word<Lanes * sizeof(T)>*>(to), pack.word);
}

template <class T, class V, int Lanes>
PYUTILS_DEVICE void store(T* to, const V (&values)[Lanes]) {
  T stored[Lanes];
#pragma unroll
  for (int k = 0; k < Lanes; ++k) stored[k] = narrow<T>(values[k]);
  Pack<T, Lanes> pack;
  memcpy(&pack.word, stored, sizeof(stored));
  store(to, pack);
}

}  // namespace pyutils::cuda
