// The arithmetic of packing: which samples share a row, and where each lies in it.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <cstdint>
#include <vector>

namespace pyutils {

using Int64Array = pybind11::array_t<int64_t, pybind11::array::c_style>;

// Puts each length in turn into the fullest bin that has room, and returns its bin's number.
Int64Array best_fit(const Int64Array& lengths, int64_t capacity, int64_t max_count);

// Describes a row of sequences of these positive lengths. `labels` may be None; otherwise the first
// label of each sequence becomes `ignored`.
void mark_sequences(const std::vector<int64_t>& lengths, pybind11::handle positions,
                    pybind11::handle sequence_ids, pybind11::handle offsets,
                    pybind11::handle labels, int64_t ignored);

}  // namespace pyutils
