// The direct path to the padding kernels. The rules for a batch's structure are in pyutils/collate.
#include <pybind11/stl.h>
#include <sys/mman.h>

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <vector>

#include "python/bindings.h"
#include "python/cast.h"
#include "python/column.h"
#include "python/dict_splitter.h"
#include "python/packing.h"
#include "python/tensor_reader.h"

namespace py = pybind11;

namespace pyutils {
namespace {

std::optional<Column> read(py::handle samples, const py::tuple& fields, Scope scope) {
  if (fields.size() != 9) throw std::invalid_argument("not a Layout");
  size_t index = 0;
  const auto next = [&] { return PyTuple_GET_ITEM(fields.ptr(), index++); };
  const auto next_int = [&] { return PyLong_AsLongLong(next()); };
  Layout layout{.join = static_cast<Join>(next_int()),
                .batch_first = next_int() != 0,
                .pad_left = next_int() != 0,
                .multiple_of = next_int(),
                .max_length = next_int(),
                .takes_scalars = next_int() != 0,
                .dim = next_int(),
                .cut_left = next_int() != 0,
                .dtype = std::nullopt};
  if (PyErr_Occurred()) throw py::error_already_set();
  if (layout.multiple_of < 1 || layout.max_length < 0 ||
      (layout.is_end_to_end() && (layout.dim != 0 || layout.pad_left))) {
    throw std::invalid_argument("not a Layout");
  }
  if (const py::handle dtype = next(); !dtype.is_none()) {
    layout.dtype = Column::find_dtype(dtype);
    if (!layout.dtype) return std::nullopt;
  }
  return Column::read(samples, layout, scope);
}

std::optional<Column> read_column(py::handle samples, const py::tuple& layout) {
  return read(samples, layout, Scope::Full);
}

// Reads, allocates and writes in one call, which small batches notice. `fills` maps a dtype to the
// padding value's bytes, or to None if it cannot hold the value.
py::object try_join(py::handle samples, const py::tuple& layout, py::handle fills) {
  const std::optional<Column> column = read(samples, layout, Scope::Basic);
  if (!column) return py::none();
  const py::object fill =
      column->holds_scalars() ? py::bytes() : py::object(fills[column->dtype()]);
  if (fill.is_none()) return py::none();
  py::object out = column->allocate();
  column->write(out, py::bytes(fill));
  return out;
}

// False if `out` has a dtype that is left to torch.
bool write_mask(py::handle out, const std::vector<int64_t>& lengths, bool pad_left) {
  DLTensor mask;
  if (!read_tensor(out.ptr(), mask)) return false;
  if (mask.device.device_type != kDLCPU || mask.ndim != 2 || mask.shape[0] != std::ssize(lengths) ||
      (mask.shape[1] > 1 && mask.strides[1] != 1)) {
    throw std::invalid_argument("out must be a CPU matrix with a row for each length");
  }
  const int64_t width = mask.shape[1];
  return dispatch_real(mask.dtype, [&]<class T>(T) {
    for (size_t i = 0; width > 0 && i < lengths.size(); ++i) {
      if (lengths[i] < 0 || lengths[i] > width) {
        throw std::invalid_argument("a length is out of range");
      }
      T* row = static_cast<T*>(mask.data) + i * mask.strides[0];
      const int64_t split = pad_left ? width - lengths[i] : lengths[i];
      std::fill(row, row + split, static_cast<T>(pad_left ? 0.f : 1.f));
      std::fill(row + split, row + width, static_cast<T>(pad_left ? 1.f : 0.f));
    }
    return true;
  });
}

// Maps fresh shared memory with one call, not a fault for each page. Meanwhile the worker's other
// threads can hand over the batch before. Only a hint, so a failure is ignored.
void map_pages([[maybe_unused]] uintptr_t address, [[maybe_unused]] size_t bytes) {
#ifdef MADV_POPULATE_WRITE
  const py::gil_scoped_release released;
  madvise(reinterpret_cast<void*>(address), bytes, MADV_POPULATE_WRITE);
#endif
}

}  // namespace

void bind_pad(py::module_& module) {
  Column::init();
  py::class_<Column>(module, "Column", py::module_local())
      .def_property_readonly("shape", &Column::shape)
      .def_property_readonly("dtype", &Column::dtype)
      .def_property_readonly("device", &Column::device)
      .def_property_readonly("holds_scalars", &Column::holds_scalars)
      .def_property_readonly("records_gradient", &Column::records_gradient)
      .def("allocate", &Column::allocate)
      .def("lengths", &Column::lengths)
      .def("write", &Column::write);
  module.def("read_column", read_column);
  module.def("try_join", try_join);
  module.def("try_split_dicts", try_split_dicts);
  module.def("map_pages", map_pages);
  module.def("write_mask", write_mask);
  module.def("mark_sequences", mark_sequences);
  module.def("best_fit", best_fit);
}

}  // namespace pyutils
