// exp, log and tanh on a Vec, good to a few units in the last place.
#pragma once

#include <limits>

#include "cpu/vec.h"

namespace pyutils::cpu::PYUTILS_ISA {
namespace detail {

inline constexpr double kLn2 = 0.693147180559945309417;
inline constexpr double kSqrtHalf = 0.707106781186547524401;

template <class T>
struct Format {
  static constexpr int kFractionBits = std::numeric_limits<T>::digits - 1;
  static constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
  // Adding this rounds to an integer, and leaves that integer in the low bits.
  static constexpr double kRounder = 1.5 * static_cast<double>(uint64_t{1} << kFractionBits);
};

// coefficient(First) + coefficient(First + 1) x + ..., up to coefficient(Last).
template <int First, int Last, double (*coefficient)(int), class V>
PYUTILS_INLINE V polynomial([[maybe_unused]] V x) {
  constexpr double kCoefficient = coefficient(First);
  if constexpr (First == Last) {
    return V(kCoefficient);
  } else {
    return polynomial<First + 1, Last, coefficient>(x) * x + V(kCoefficient);
  }
}

constexpr double inverse_factorial(int n) {
  return n == 0 ? 1 : inverse_factorial(n - 1) / n;
}

constexpr double inverse_odd_number(int n) {
  return 1.0 / (2 * n + 1);
}

// exp(r) for |r| <= ln(2) / 2, fitted for the least largest relative error (1e-7) given that
// exp(0) is exactly 1. Taylor's series needs two more terms to do as well.
constexpr double fitted_exp_coefficient(int n) {
  constexpr double kCoefficients[] = {1,           0.999999702,  0.499991506,
                                      0.166676357, 0.0418979302, 0.00829031505};
  return kCoefficients[n];
}

// exp(x) = power * exp(rest), where power is a power of two and |rest| <= ln(2) / 2.
template <class V>
struct ExpParts {
  V power;
  V rest;
};

// Below the normal range the power is 0, as subnormals are slow to compute on.
template <class T>
PYUTILS_INLINE ExpParts<Vec<T>> exp_parts(Vec<T> x) {
  using V = Vec<T>;
  x = maximum(V(-Format<T>::kBias * kLn2), x);
  const V rounder(Format<T>::kRounder + Format<T>::kBias);
  const V biased = x * V(1 / kLn2) + rounder;
  const V exponent = biased - rounder;
  const V power = V::from_bits(biased.bits() << Format<T>::kFractionBits);
#ifdef __FMA__
  // A fused product is not rounded, and ln 2 happens to lie very near a float.
  if constexpr (sizeof(T) == 4) return {power, x - exponent * V(kLn2)};
#endif
  // ln 2 in two parts, the first so short that its product with an exponent is exact.
  constexpr double kLn2High = 22713.0 / 32768;
  constexpr double kLn2Low = 1.42860682030941723212e-6;
  return {power, (x - exponent * V(kLn2High)) - exponent * V(kLn2Low)};
}

template <class T>
inline constexpr int kTaylorDegree = sizeof(T) == 4 ? 7 : 13;

// x = 2^exponent * fraction, with the fraction between sqrt(1/2) and sqrt(2).
template <class V>
struct LogParts {
  V exponent;
  V fraction;
};

template <class T>
PYUTILS_INLINE LogParts<Vec<T>> log_parts(Vec<T> x) {
  using V = Vec<T>;
  const auto biased = (x.bits() + V(1).bits() - V(kSqrtHalf).bits()) >> Format<T>::kFractionBits;
  const V rounded = V::from_bits(V(Format<T>::kRounder).bits() + biased);
  return {rounded - V(Format<T>::kRounder + Format<T>::kBias),
          V::from_bits(x.bits() + V(1).bits() - (biased << Format<T>::kFractionBits))};
}

// log(f) = 2 atanh(s), where s = (f - 1) / (f + 1).
template <class T>
PYUTILS_INLINE Vec<T> log_of_fraction(Vec<T> fraction, Vec<T> excess) {
  const Vec<T> s = excess / (fraction + Vec<T>(1));
  return (s + s) * polynomial<0, sizeof(T) == 4 ? 4 : 10, inverse_odd_number>(s * s);
}

}  // namespace detail

// For x up to about 80.
template <class T>
PYUTILS_INLINE Vec<T> exp(Vec<T> x) {
  using namespace detail;
  const auto [power, rest] = exp_parts(x);
  if constexpr (sizeof(T) == 4) {
    return power * polynomial<0, 5, fitted_exp_coefficient>(rest);
  } else {
    return power * polynomial<0, kTaylorDegree<T>, inverse_factorial>(rest);
  }
}

template <class T>
PYUTILS_INLINE ExpAndExpm1<Vec<T>> exp_and_expm1(Vec<T> x) {
  using namespace detail;
  const auto [power, rest] = exp_parts(x);
  const Vec<T> series = rest * polynomial<1, kTaylorDegree<T>, inverse_factorial>(rest);
  return {power * series + power, power * series + (power - Vec<T>(1))};
}

// For finite x above -1.
template <class T>
PYUTILS_INLINE Vec<T> log1p(Vec<T> x) {
  using V = Vec<T>;
  const V sum = V(1) + x;
  const auto [exponent, fraction] = detail::log_parts(sum);
  const V lost_in_sum = (x - (sum - V(1))) / sum;
  return exponent * V(detail::kLn2) +
         (detail::log_of_fraction(fraction, fraction - V(1)) + lost_in_sum);
}

// For finite x above 0. `excess` is x - 1, with the digits that an x near 1 has no room for.
template <class T>
PYUTILS_INLINE Vec<T> log(Vec<T> x, Vec<T> excess) {
  using V = Vec<T>;
  const auto [exponent, fraction] = detail::log_parts(x);
  return exponent * V(detail::kLn2) +
         detail::log_of_fraction(fraction, where(exponent == V(0), excess, fraction - V(1)));
}

template <class T>
PYUTILS_INLINE Vec<T> tanh(Vec<T> x) {
  using V = Vec<T>;
  const auto sign = x.bits() & V(-0.0).bits();
  // By way of expm1(-2 |x|), which keeps small results accurate.
  const V expm1 = exp_and_expm1(V(-2) * V::from_bits(x.bits() ^ sign)).expm1;
  return V::from_bits((expm1 / (V(-2) - expm1)).bits() ^ sign);
}

}  // namespace pyutils::cpu::PYUTILS_ISA
