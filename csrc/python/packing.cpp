#include "python/packing.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <numeric>
#include <stdexcept>

#include "python/profiler.h"
#include "python/tensor_reader.h"

namespace py = pybind11;

namespace pyutils {
namespace {

template <class T>
T* integer_row(py::handle tensor, int64_t size) {
  DLTensor row;
  const bool usable = read_tensor(tensor.ptr(), row) && row.device.device_type == kDLCPU &&
                      row.dtype == DLDataType{kDLInt, 8 * sizeof(T), 1} && row.ndim > 0 &&
                      row.shape[row.ndim - 1] == size &&
                      span_in_bytes(row) == size * static_cast<int64_t>(sizeof(T));
  if (!usable) throw std::invalid_argument("out must be a contiguous row of the right integers");
  return static_cast<T*>(row.data);
}

}  // namespace

Int64Array best_fit(const Int64Array& lengths, int64_t capacity, int64_t max_count) {
  struct Bin {
    int64_t room;
    int32_t number;
    int32_t count;
  };
  const auto has_less = [](const Bin& bin, int64_t room) { return bin.room < room; };
  const auto length = lengths.unchecked<1>();
  Int64Array numbers(length.size());
  int64_t* number = numbers.mutable_data();

  std::vector<Bin> open;  // by room, and among equals the last used comes first
  int32_t bins = 0;
  for (py::ssize_t i = 0; i < length.size(); ++i) {
    auto taken = std::lower_bound(open.begin(), open.end(), length(i), has_less);
    if (taken == open.end()) taken = open.insert(taken, {capacity, bins++, 0});
    const Bin bin{taken->room - length(i), taken->number, taken->count + 1};
    number[i] = bin.number;
    if (bin.room == 0 || bin.count == max_count) {
      open.erase(taken);
    } else {
      const auto place = std::lower_bound(open.begin(), taken, bin.room, has_less);
      std::move_backward(place, taken, taken + 1);
      *place = bin;
    }
  }
  return numbers;
}

void mark_sequences(const std::vector<int64_t>& lengths, py::handle positions,
                    py::handle sequence_ids, py::handle offsets, py::handle labels,
                    int64_t ignored) {
  const ProfiledScope profiled("pyutils::mark_sequences");
  int64_t total = 0;
  for (const int64_t length : lengths) {
    if (length < 1 || length > std::numeric_limits<int32_t>::max() - total) {
      throw std::invalid_argument("a length is out of range");
    }
    total += length;
  }
  int64_t* position = integer_row<int64_t>(positions, total);
  int32_t* sequence_id = integer_row<int32_t>(sequence_ids, total);
  int32_t* offset = integer_row<int32_t>(offsets, lengths.size() + 1);
  int64_t* label = labels.is_none() ? nullptr : integer_row<int64_t>(labels, total);

  int64_t start = 0;
  for (size_t i = 0; i < lengths.size(); start += lengths[i++]) {
    std::iota(position + start, position + start + lengths[i], int64_t{0});
    std::fill_n(sequence_id + start, lengths[i], static_cast<int32_t>(i));
    offset[i] = start;
    if (label) label[start] = ignored;
  }
  offset[lengths.size()] = total;
}

}  // namespace pyutils
