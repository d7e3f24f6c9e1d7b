// The per-element maths in this folder is written once, over a number type V. V is a float or
// a double on CUDA, and a cpu::Vec on the CPU, which overloads the functions below.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#ifdef __CUDACC__
#define PYUTILS_INLINE __host__ __device__ __forceinline__
#else
#define PYUTILS_INLINE inline __attribute__((always_inline))
#endif

namespace pyutils {

using std::exp;
using std::fabs;
using std::log1p;
using std::tanh;

template <class T>
inline constexpr T kLowest = std::numeric_limits<T>::lowest();
template <class T>
inline constexpr T kInfinity = std::numeric_limits<T>::infinity();
template <class T>
inline constexpr T kNaN = std::numeric_limits<T>::quiet_NaN();

template <class T>
PYUTILS_INLINE T where(bool condition, T yes, T no) {
  return condition ? yes : no;
}

// Gives `b` if either is NaN.
template <class T>
PYUTILS_INLINE T maximum(T a, T b) {
  return a > b ? a : b;
}

template <class V>
struct ExpAndExpm1 {
  V exp;
  V expm1;
};

PYUTILS_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

}  // namespace pyutils
