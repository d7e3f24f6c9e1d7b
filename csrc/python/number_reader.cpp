#include "python/number_reader.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "python/cast.h"

namespace pyutils {
namespace {

bool is_sequence(PyObject* object) {
  return PyList_CheckExact(object) || PyTuple_CheckExact(object);
}

std::span<PyObject*> items_of(PyObject* sequence) {
  return {PySequence_Fast_ITEMS(sequence), static_cast<size_t>(Py_SIZE(sequence))};
}

// False if the int is beyond int64.
inline bool read_int(PyObject* object, int64_t& value) {
  // Nearly every int has one digit, and the call would take longer than all the rest.
  const auto* number = reinterpret_cast<PyLongObject*>(object);
#if PY_VERSION_HEX >= 0x030C0000
  if (PyUnstable_Long_IsCompact(number)) {
    value = PyUnstable_Long_CompactValue(number);
    return true;
  }
#else
  if (const int64_t sign = Py_SIZE(object); sign >= -1 && sign <= 1) {
    value = sign == 0 ? 0 : sign * number->ob_digit[0];
    return true;
  }
#endif
  int overflow = 0;
  value = PyLong_AsLongLongAndOverflow(object, &overflow);
  return overflow == 0;
}

inline NumberKind kind_of(PyObject* object) {
  int64_t value = 0;
  if (PyLong_CheckExact(object))
    return read_int(object, value) ? NumberKind::Int : NumberKind::None;
  if (PyFloat_CheckExact(object)) return NumberKind::Float;
  return PyBool_Check(object) ? NumberKind::Bool : NumberKind::None;
}

// Calls `body` with the number as an int64_t or a double. False if `object` is not one.
template <class Body>
inline bool visit_number(PyObject* object, Body body) {
  if (int64_t whole = 0; PyLong_CheckExact(object)) return read_int(object, whole) && body(whole);
  if (PyFloat_CheckExact(object)) return body(PyFloat_AS_DOUBLE(object));
  return PyBool_Check(object) && body(int64_t{object == Py_True});
}

template <class T>
inline bool read_number(PyObject* object, T& out) {
  return visit_number(object, [&](auto value) {
    store(value, out);
    return true;
  });
}

template <class T>
bool all_fit(PyObject* object) {
  if (is_sequence(object)) return std::ranges::all_of(items_of(object), all_fit<T>);
  T unused;
  return visit_number(object, [&](auto value) { return store(value, unused); });
}

double volume_of(const int64_t (&shape)[cpu::kMaxPadDims]) {
  double volume = 1;
  for (const int64_t size : shape) volume *= std::max<int64_t>(size, 1);
  return volume;
}

// The sample may have changed since it was measured, so every size and type is checked again.
template <class T>
bool write_items(std::span<PyObject*> items, int depth, const NumberTarget& target, T* out) {
  if (depth == target.dim && std::ssize(items) > target.max_length) {
    items = target.cut_left ? items.last(target.max_length) : items.first(target.max_length);
  }
  const int64_t count = items.size();
  const int64_t spare = target.shape[depth] - count;
  if (spare < 0) return false;
  int64_t step = 1;
  for (int d = depth + 1; d < target.ndim; ++d) step *= target.shape[d];

  T fill;
  std::memcpy(static_cast<void*>(&fill), target.fill, sizeof(T));
  const bool left = depth == target.dim && target.pad_left;
  std::fill_n(out + (left ? 0 : count * step), spare * step, fill);
  if (left) out += spare * step;

  if (depth + 1 == target.ndim) {
    for (PyObject* item : items) {
      if (!read_number(item, *out++)) return false;
    }
    return true;
  }
  for (PyObject* item : items) {
    if (!is_sequence(item) || !write_items(items_of(item), depth + 1, target, out)) return false;
    out += step;
  }
  return true;
}

}  // namespace

bool NumberBox::add(PyObject* sample, int depth) {
  std::span<PyObject*> numbers(&sample, 1);
  if (is_sequence(sample)) {
    if (depth == cpu::kMaxPadDims) return false;
    const std::span<PyObject*> items = items_of(sample);
    if (std::ssize(items) > shape[depth]) {
      shape[depth] = items.size();
      if (volume_of(shape) > max_volume) return false;
    }
    list_dims = std::max(list_dims, ++depth);
    if (items.empty() || is_sequence(items[0])) {
      return std::all_of(items.begin(), items.end(),
                         [&](PyObject* item) { return is_sequence(item) && add(item, depth); });
    }
    numbers = items;
  }
  if (ndim >= 0 && ndim != depth) return false;
  ndim = depth;
  NumberKind widest = kind;
  for (PyObject* number : numbers) {
    const NumberKind found = kind_of(number);
    if (found == NumberKind::None) return false;
    widest = std::max(widest, found);
  }
  kind = widest;
  return true;
}

int64_t longest_list(PyObject* sample, int depth) {
  if (depth == 0) return Py_SIZE(sample);
  int64_t longest = 0;
  for (PyObject* row : items_of(sample)) longest = std::max(longest, longest_list(row, depth - 1));
  return longest;
}

bool numbers_fit(PyObject* sample, DLDataType dtype) {
  return dispatch_real(dtype, [&]<class T>(T) { return all_fit<T>(sample); });
}

bool write_numbers(PyObject* sample, const NumberTarget& target, char* out) {
  return dispatch_real(target.dtype, [&]<class T>(T) {
    T* values = reinterpret_cast<T*>(out);
    if (target.ndim == 0) return read_number(sample, *values);
    return is_sequence(sample) && write_items(items_of(sample), 0, target, values);
  });
}

}  // namespace pyutils
