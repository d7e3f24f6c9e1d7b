// Changes the dtype of numbers. A float may be rounded; any other change of value is reported.
#pragma once

#include <ATen/dlpack.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "cpu/pad_strided.h"

namespace pyutils {

// Returns `body` of a value of the type that `dtype` names, or false if it is not one of these.
template <class Body>
bool dispatch_real(DLDataType dtype, Body body) {
  const auto is = [&](uint8_t code, uint8_t bits) {
    return dtype.code == code && dtype.bits == bits;
  };
  if (is(kDLInt, 64)) return body(int64_t{});
  if (is(kDLInt, 32)) return body(int32_t{});
  if (is(kDLInt, 16)) return body(int16_t{});
  if (is(kDLInt, 8)) return body(int8_t{});
  if (is(kDLUInt, 32)) return body(uint32_t{});
  if (is(kDLUInt, 16)) return body(uint16_t{});
  if (is(kDLUInt, 8)) return body(uint8_t{});
  if (is(kDLBool, 8)) return body(bool{});
  if (is(kDLFloat, 64)) return body(double{});
  if (is(kDLFloat, 32)) return body(float{});
  if (is(kDLFloat, 16)) return body(torch::headeronly::Half{});
  if (is(kDLBfloat, 16)) return body(torch::headeronly::BFloat16{});
  return false;
}

// `Wide` is int64_t or double. Returns whether T holds the value; `out` is written either way.
template <class Wide, class T>
inline bool store(Wide value, T& out) {
  using Limits = std::numeric_limits<T>;
  if constexpr (!std::is_integral_v<T>) {
    out = static_cast<std::conditional_t<std::is_same_v<T, double>, double, float>>(value);
    const double size = std::abs(static_cast<double>(value));
    return !(size > static_cast<double>(Limits::max())) || std::isinf(size);
  } else if constexpr (std::is_integral_v<Wide>) {
    out = static_cast<T>(value);
    return out == value;
  } else {
    const bool in_range = value >= Limits::min() && value < static_cast<double>(Limits::max()) + 1;
    out = in_range ? static_cast<T>(value) : T{};
    return in_range && static_cast<double>(out) == value;
  }
}

// Writes `source` to contiguous memory. False if a dtype is unsupported or a value does not fit.
bool cast_elements(const cpu::StridedSource& source, int ndim, DLDataType from, DLDataType to,
                   char* out);

}  // namespace pyutils
