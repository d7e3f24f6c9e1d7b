#include "python/cast.h"

#include <algorithm>

namespace pyutils {
namespace {

// Values pass through a block of int64 or double, so each dtype needs a loop in and a loop out,
// and not one for every other dtype.
constexpr int64_t kCastBlock = 512;

template <class Wide>
bool store_block(const Wide* values, int64_t count, DLDataType to, char* out) {
  return dispatch_real(to, [&]<class T>(T) {
    int misfits = 0;
    for (int64_t i = 0; i < count; ++i) misfits |= !store(values[i], reinterpret_cast<T*>(out)[i]);
    return misfits == 0;
  });
}

template <class T>
bool cast_row(const char* in, int64_t count, int64_t stride, DLDataType to, char* out) {
  // NumPy and torch both allow a bool's byte to be any number.
  using Stored = std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>;
  std::conditional_t<std::is_integral_v<T>, int64_t, double> block[kCastBlock];
  for (int64_t begin = 0; begin < count; begin += kCastBlock) {
    const int64_t size = std::min(kCastBlock, count - begin);
    const auto load = [&](auto step) {
      for (int64_t i = 0; i < size; ++i) {
        block[i] = static_cast<T>(*reinterpret_cast<const Stored*>(in + (begin + i) * step));
      }
    };
    // A constant stride lets the compiler vectorize.
    stride == sizeof(T) ? load(std::integral_constant<int64_t, sizeof(T)>{}) : load(stride);
    if (!store_block(block, size, to, out + begin * (to.bits / 8))) return false;
  }
  return true;
}

bool cast_rows(const char* in, const int64_t* shape, const int64_t* strides, int ndim,
               DLDataType from, DLDataType to, char*& out) {
  if (ndim > 1) {
    for (int64_t i = 0; i < *shape; ++i) {
      if (!cast_rows(in + i * *strides, shape + 1, strides + 1, ndim - 1, from, to, out)) {
        return false;
      }
    }
    return true;
  }
  const bool fits =
      dispatch_real(from, [&]<class T>(T) { return cast_row<T>(in, *shape, *strides, to, out); });
  out += *shape * (to.bits / 8);
  return fits;
}

}  // namespace

bool cast_elements(const cpu::StridedSource& source, int ndim, DLDataType from, DLDataType to,
                   char* out) {
  return cast_rows(source.data, source.shape, source.strides, std::max(ndim, 1), from, to, out);
}

}  // namespace pyutils
