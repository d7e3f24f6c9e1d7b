// Reads Python's own bools, ints and floats, alone or in nested lists and tuples. Subclasses are
// refused, so no Python code runs meanwhile, and nothing can change a list while it is read.
#pragma once

#include <ATen/dlpack.h>
#include <Python.h>

#include <cstdint>

#include "cpu/pad_strided.h"

namespace pyutils {

// Lists that repeat one another can stand for any number of values. Mirrors MAX_VALUES in Python.
inline constexpr int64_t kMaxListValues = int64_t{1} << 28;

// In the order of promotion.
enum class NumberKind { None, Bool, Int, Float };

// The smallest box that holds every sample added.
struct NumberBox {
  int64_t max_volume;
  NumberKind kind = NumberKind::None;
  int ndim = -1;      // the depth of the numbers, once one has been seen
  int list_dims = 0;  // the depth to which there are lists, perhaps empty ones
  int64_t shape[cpu::kMaxPadDims] = {};

  // False if `sample` holds anything else, an int beyond int64, or numbers at another depth, or
  // if the box outgrows `max_volume`.
  bool add(PyObject* sample, int depth = 0);
};

// The next two are for a sample that a box has just taken.
int64_t longest_list(PyObject* sample, int depth);
bool numbers_fit(PyObject* sample, DLDataType dtype);

struct NumberTarget {
  DLDataType dtype;
  int ndim;
  const int64_t* shape;  // of this sample, padded
  int dim;               // which the next three concern
  int64_t max_length;
  bool cut_left;
  bool pad_left;
  const unsigned char* fill;
};

// Writes `sample`, cut and padded. False if it does not fit `target`.
bool write_numbers(PyObject* sample, const NumberTarget& target, char* out);

}  // namespace pyutils
