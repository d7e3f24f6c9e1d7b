// One SIMD register of floats or doubles, on the compiler's vector extensions.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#include "common/scalar.h"

namespace pyutils::cpu::PYUTILS_ISA {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

template <class T, int Bytes>
struct RegisterOf {
  typedef T type __attribute__((vector_size(Bytes)));
};
template <class T, int Bytes = kVectorBytes>
using Register = typename RegisterOf<T, Bytes>::type;

template <class To, class From>
PYUTILS_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

template <class T>
struct Vec {
  using Scalar = T;
  using Bits = Register<std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;
  using Mask = decltype(Register<T>{} == Register<T>{});
  static constexpr int kLanes = kVectorBytes / sizeof(T);

  Register<T> lanes;

  Vec() = default;
  PYUTILS_INLINE Vec(Register<T> value) : lanes(value) {}
  template <class S, class = std::enable_if_t<std::is_arithmetic_v<S>>>
  PYUTILS_INLINE explicit Vec(S value) : lanes(static_cast<T>(value) - Register<T>{}) {}

  // Lane i holds make(i).
  template <class Make>
  static PYUTILS_INLINE Vec generate(Make make) {
    Vec result(0);
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) result.lanes[lane] = make(lane);
    return result;
  }

  static PYUTILS_INLINE Vec lane_numbers() {
    return generate([](int lane) { return static_cast<T>(lane); });
  }

  static PYUTILS_INLINE Vec from_bits(Bits bits) { return bit_cast<Register<T>>(bits); }
  PYUTILS_INLINE Bits bits() const { return bit_cast<Bits>(lanes); }

  friend PYUTILS_INLINE Vec operator-(Vec a) { return -a.lanes; }
  friend PYUTILS_INLINE Vec operator+(Vec a, Vec b) { return a.lanes + b.lanes; }
  friend PYUTILS_INLINE Vec operator-(Vec a, Vec b) { return a.lanes - b.lanes; }
  friend PYUTILS_INLINE Vec operator*(Vec a, Vec b) { return a.lanes * b.lanes; }
  friend PYUTILS_INLINE Vec operator/(Vec a, Vec b) { return a.lanes / b.lanes; }
  friend PYUTILS_INLINE Mask operator==(Vec a, Vec b) { return a.lanes == b.lanes; }
  friend PYUTILS_INLINE Mask operator<(Vec a, Vec b) { return a.lanes < b.lanes; }
  friend PYUTILS_INLINE Mask operator>(Vec a, Vec b) { return a.lanes > b.lanes; }
  friend PYUTILS_INLINE Vec where(Mask mask, Vec yes, Vec no) {
    return mask ? yes.lanes : no.lanes;
  }
  friend PYUTILS_INLINE Vec fabs(Vec a) { return from_bits(a.bits() & ~Vec(-0.0).bits()); }
  // Gives `b` if either is NaN.
  friend PYUTILS_INLINE Vec maximum(Vec a, Vec b) {
    // GCC takes two instructions over the generic form when `a` is a constant.
#if defined(__AVX512F__)
    if constexpr (sizeof(T) == 4) return _mm512_maskz_max_ps(0xffff, a.lanes, b.lanes);
#elif defined(__AVX2__)
    if constexpr (sizeof(T) == 4) return _mm256_max_ps(a.lanes, b.lanes);
#endif
    return a.lanes > b.lanes ? a.lanes : b.lanes;
  }

  // The first `count` lanes of this, then those of `rest`.
  PYUTILS_INLINE Vec first(int count, Vec rest) const {
    return count == kLanes ? *this : where(lane_numbers() < Vec(count), *this, rest);
  }

  PYUTILS_INLINE T sum() const {
    return fold<kVectorBytes>(lanes, [](auto a, auto b) { return a + b; });
  }
  PYUTILS_INLINE T max() const {
    return fold<kVectorBytes>(lanes, [](auto a, auto b) { return a > b ? a : b; });
  }

 private:
  template <int Bytes, class Combine>
  static PYUTILS_INLINE T fold(Register<T, Bytes> value, Combine combine) {
    if constexpr (Bytes == 2 * sizeof(T)) {
      return combine(value[0], value[1]);
    } else {
      Register<T, Bytes / 2> halves[2];
      std::memcpy(halves, &value, Bytes);
      return fold<Bytes / 2>(combine(halves[0], halves[1]), combine);
    }
  }
};

// Calls body(index, count) for each vector of `size` elements. The count of all but the last is
// a constant, so the code for partial vectors drops out of the main loop. Call it from a flattened
// function. It is not always_inline, since GCC stops flattening at such a function.
template <class V, class Body>
void for_each_vector(int64_t size, Body body) {
  int64_t index = 0;
  for (; index + V::kLanes <= size; index += V::kLanes) body(index, V::kLanes);
  if (index < size) body(index, static_cast<int>(size - index));
}

}  // namespace pyutils::cpu::PYUTILS_ISA
