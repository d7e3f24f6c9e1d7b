// Loads and stores that convert between a storage type and a Vec.
#pragma once

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "common/dtype.h"
#include "cpu/vec.h"

namespace pyutils::cpu::PYUTILS_ISA {
namespace detail {

using Floats = Vec<float>;
using Words = Floats::Bits;
using HalfWords = Register<uint16_t, kVectorBytes / 2>;

// Touches no memory past `bytes`; the rest of the register is zero.
template <class R>
PYUTILS_INLINE R read(const void* from, int bytes) {
  R value{};
  if (bytes == sizeof(R)) {
    std::memcpy(&value, from, sizeof(R));
    return value;
  }
#if defined(__AVX512F__)
  const __m512i wide = _mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, from);
  std::memcpy(&value, &wide, sizeof(R));
#else
  std::memcpy(&value, from, bytes);
#endif
  return value;
}

template <class R>
PYUTILS_INLINE void write(void* to, R value, int bytes) {
  if (bytes == sizeof(R)) {
    std::memcpy(to, &value, sizeof(R));
    return;
  }
#if defined(__AVX512F__)
  __m512i wide{};
  std::memcpy(&wide, &value, sizeof(R));
  _mm512_mask_storeu_epi8(to, (uint64_t{1} << bytes) - 1, wide);
#else
  std::memcpy(to, &value, bytes);
#endif
}

// GCC takes several instructions over the generic form of these two.
PYUTILS_INLINE Words widen(HalfWords value) {
#if defined(__AVX512F__)
  return bit_cast<Words>(_mm512_maskz_cvtepu16_epi32(0xffff, bit_cast<__m256i>(value)));
#elif defined(__AVX2__)
  return bit_cast<Words>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(value)));
#else
  return __builtin_convertvector(value, Words);
#endif
}

PYUTILS_INLINE HalfWords narrow(Words value) {
#if defined(__AVX512F__)
  return bit_cast<HalfWords>(_mm512_maskz_cvtepi32_epi16(0xffff, bit_cast<__m512i>(value)));
#elif defined(__AVX2__)
  const auto both = bit_cast<__m256i>(value);
  return bit_cast<HalfWords>(
      _mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
#else
  return __builtin_convertvector(value, HalfWords);
#endif
}

PYUTILS_INLINE Floats decode(HalfWords value, BFloat16) {
  return Floats::from_bits(widen(value) << 16);
}

PYUTILS_INLINE HalfWords encode(Floats value, BFloat16) {
  const Words bits = value.bits();
  const Words nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return narrow(value == value ? nearest_even : Words{} + 0x7fc0);
}

PYUTILS_INLINE Floats decode(HalfWords value, Float16) {
#if defined(__AVX512F__)
  return bit_cast<Register<float>>(_mm512_maskz_cvtph_ps(0xffff, bit_cast<__m256i>(value)));
#elif defined(__AVX2__)
  return bit_cast<Register<float>>(_mm256_cvtph_ps(bit_cast<__m128i>(value)));
#elif defined(__aarch64__)
  return bit_cast<Register<float>>(vcvt_f32_f16(bit_cast<float16x4_t>(value)));
#else
  const Words bits = widen(value);
  const Words exponent = bits & 0x7c00;
  const Words normal = ((bits & 0x7fff) << 13) + ((127 - 15) << 23);
  // A subnormal is read with the smallest exponent, then loses the leading 1 that this implied.
  const Words subnormal = (Floats::from_bits(normal + (1 << 23)) - Floats(0x1p-14f)).bits();
  const Words size = exponent == 0 ? subnormal : exponent == 0x7c00 ? normal | 0x7f800000 : normal;
  return Floats::from_bits(size | ((bits & 0x8000) << 16));
#endif
}

PYUTILS_INLINE HalfWords encode(Floats value, Float16) {
#if defined(__AVX512F__)
  return bit_cast<HalfWords>(_mm512_maskz_cvtps_ph(0xffff, value.lanes, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return bit_cast<HalfWords>(_mm256_cvtps_ph(value.lanes, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  return bit_cast<HalfWords>(vcvt_f16_f32(bit_cast<float32x4_t>(value.lanes)));
#else
  const Words bits = value.bits() & 0x7fffffff;
  const Floats size = Floats::from_bits(bits);
  const Words normal = (bits - ((127 - 15) << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
  // Floats near 0.5 are spaced like subnormal halves, so the addition does the rounding.
  const Words subnormal = (size + Floats(0.5f)).bits() - Floats(0.5f).bits();
  const Words special = size == size ? Words{} + 0x7c00 : Words{} + 0x7e00;
  const Words result =
      size < Floats(0x1p-14f) ? subnormal : (size < Floats(0x1p16f) ? normal : special);
  return narrow(result | ((value.bits() >> 16) & 0x8000));
#endif
}

}  // namespace detail

// The address may be past the end of the array: a prefetch never faults.
PYUTILS_INLINE void prefetch(const void* from, int64_t bytes_ahead) {
  __builtin_prefetch(
      reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + bytes_ahead));
}

// Reads `count` elements; the other lanes are zero.
template <class V, class T>
PYUTILS_INLINE V load(const T* from, int count) {
  using Scalar = typename V::Scalar;
  if constexpr (std::is_same_v<T, Scalar>) {
    return detail::read<Register<T>>(from, count * sizeof(T));
  } else if constexpr (std::is_same_v<T, double>) {
    return V::generate([&](int lane) { return lane < count ? from[lane] : 0; });
  } else if constexpr (std::is_same_v<Scalar, float>) {
    return detail::decode(detail::read<detail::HalfWords>(from, count * sizeof(T)), T{});
  } else {
    const Vec<float> floats = load<Vec<float>>(from, count);
    return V::generate([&](int lane) { return floats.lanes[lane]; });
  }
}

template <class V, class T>
PYUTILS_INLINE void store(T* to, V value, int count) {
  using Scalar = typename V::Scalar;
  if constexpr (std::is_same_v<T, Scalar>) {
    detail::write(to, value.lanes, count * sizeof(T));
  } else if constexpr (std::is_same_v<Scalar, float>) {
    detail::write(to, detail::encode(value, T{}), count * sizeof(T));
  } else {
    const auto narrowed = [&](int lane) {
      return static_cast<float>(value.lanes[lane % V::kLanes]);
    };
    store(to, Vec<float>::generate(narrowed), count);
  }
}

// Lane i is base[offsets[i]]. Every lane's offset must be valid.
template <class V, class T>
PYUTILS_INLINE V gather(const T* base, const int64_t* offsets) {
  if constexpr (std::is_arithmetic_v<T>) {
    return V::generate([&](int lane) { return base[offsets[lane]]; });
  } else {
    detail::HalfWords values{};
#pragma GCC unroll 16
    for (int lane = 0; lane < V::kLanes; ++lane) values[lane] = base[offsets[lane]].bits;
    return detail::decode(values, T{});
  }
}

template <class V, class T>
PYUTILS_INLINE void scatter(T* base, const int64_t* offsets, V value, int count) {
  T values[V::kLanes];
  store(values, value, V::kLanes);
  for (int lane = 0; lane < count; ++lane) base[offsets[lane]] = values[lane];
}

}  // namespace pyutils::cpu::PYUTILS_ISA
