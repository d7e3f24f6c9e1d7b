#include "python/column.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>

#include "ops/backend.h"
#include "python/array_reader.h"
#include "python/number_reader.h"
#include "python/profiler.h"
#include "python/tensor_reader.h"

namespace py = pybind11;

namespace pyutils {
namespace {

// Other threads may keep the GIL for milliseconds, so a short copy does not let go of it.
constexpr int64_t kBytesWorthReleasingGil = 1 << 20;

// The references are kept for the life of the process.
py::handle cpu_device;
py::handle get_default_dtype;
py::handle empty_strided;
py::handle dtype_and_device;

bool same(DLDevice a, DLDevice b) {
  return a.device_type == b.device_type && a.device_id == b.device_id;
}

py::tuple to_tuple(const int64_t* values, int count) {
  py::tuple result(count);
  for (int i = 0; i < count; ++i)
    PyTuple_SET_ITEM(result.ptr(), i, py::int_(values[i]).release().ptr());
  return result;
}

bool is_contiguous(const int64_t* shape, const int64_t* strides, int ndim, uint64_t expected) {
  for (int d = ndim - 1; d >= 0; --d) {
    if (shape[d] == 0) return true;
    if (shape[d] != 1 && static_cast<uint64_t>(strides[d]) != expected) {
      return std::count(shape, shape + d, 0) > 0;
    }
    expected *= shape[d];
  }
  return true;
}

[[noreturn]] void report_change(size_t index) {
  throw std::runtime_error("sample " + std::to_string(index) + " changed while it was collated");
}

}  // namespace

void Column::init() {
  init_array_reader();
  const py::module_ torch = py::module_::import("torch");
  const py::object intern = py::module_::import("sys").attr("intern");
  cpu_device = torch.attr("device")("cpu").release();
  get_default_dtype = py::object(torch.attr("get_default_dtype")).release();
  empty_strided = py::object(torch.attr("empty_strided")).release();
  dtype_and_device = py::make_tuple(intern("dtype"), intern("device")).release();
}

std::optional<Column> Column::read(py::handle samples, const Layout& layout, Scope scope) {
  PyObject* sequence = samples.ptr();
  if (!PyList_CheckExact(sequence) && !PyTuple_CheckExact(sequence)) return std::nullopt;
  const size_t count = Py_SIZE(sequence);
  if (count == 0) return std::nullopt;
  PyObject* const* items = PySequence_Fast_ITEMS(sequence);
  if (PyDict_CheckExact(items[0]) || PyTuple_CheckExact(items[0])) return std::nullopt;
  const bool numbers =
      PyList_CheckExact(items[0]) || PyLong_Check(items[0]) || PyFloat_CheckExact(items[0]);

  // Take our own references before any Python code can run and change the list.
  Column column(layout);
  column.samples_.resize(count);
  for (size_t i = 0; i < count; ++i) {
    column.samples_[i].object = py::reinterpret_borrow<py::object>(items[i]);
  }
  column.sources_.reserve(count);
  if (!(numbers ? column.read_numbers() : column.read_buffers(scope))) return std::nullopt;
  if (!column.settle_shape()) return std::nullopt;
  return column;
}

bool Column::read_numbers() {
  NumberBox box;
  for (const Sample& sample : samples_) {
    PyObject* object = sample.object.ptr();
    const bool is_list = PyList_CheckExact(object);
    if (PyTuple_Check(object) || (is_list && layout_.join != Join::PadAll)) return false;
    if (!box.add(object)) return false;
    sources_.push_back(
        {nullptr, {is_list ? std::min<int64_t>(Py_SIZE(object), layout_.max_length) : 1}, {}});
  }
  if (box.ndim != box.list_dims) return false;
  ndim_ = box.ndim;
  std::copy_n(box.shape, ndim_, shape_);

  dtype_ = box.kind == NumberKind::Bool  ? DLDataType{kDLBool, 8, 1}
           : box.kind == NumberKind::Int ? DLDataType{kDLInt, 64, 1}
                                         : DLDataType{kDLFloat, 64, 1};
  if (box.kind == NumberKind::Float && layout_.join == Join::PadAll) {
    const py::object wanted = get_default_dtype();
    if (!wanted.is(find_torch_dtype(dtype_))) dtype_.bits = 32;
    if (!wanted.is(find_torch_dtype(dtype_))) return false;
  }
  return true;
}

bool Column::read_buffers(Scope scope) {
  for (size_t i = 0; i < samples_.size(); ++i) {
    if (!read_buffer(i) || !take_shape(sources_[i], i == 0)) return false;
    if (scope == Scope::Basic && (records_gradient_ || !on_cpu())) return false;
  }
  return static_cast<bool>(dtype());
}

bool Column::read_buffer(size_t index) {
  Sample& sample = samples_[index];
  cpu::StridedSource& source = sources_.emplace_back();
  int ndim = 0;
  DLDataType dtype;
  DLDevice device{kDLCPU, 0};
  if (DLTensor tensor; read_tensor(sample.object.ptr(), tensor)) {
    if (tensor.ndim > cpu::kMaxPadDims) return false;
    ndim = tensor.ndim;
    dtype = tensor.dtype;
    device = tensor.device;
    sample.holder = Holder::Tensor;
    sample.span = span_in_bytes(tensor);
    source.data = static_cast<const char*>(tensor.data);
    for (int d = 0; d < ndim; ++d) {
      source.shape[d] = tensor.shape[d];
      // A stride that is never stepped over may be too large to multiply.
      const bool used = sample.span > 0 && tensor.shape[d] > 1;
      source.strides[d] = used ? tensor.strides[d] * (dtype.bits / 8) : 0;
    }
    records_gradient_ = records_gradient_ || pyutils::records_gradient(sample.object.ptr(), dtype);
  } else {
    if (!read_array(sample.object, source, ndim, dtype)) {
      sample.object = array_from_scalar(sample.object);
      if (!sample.object || !read_array(sample.object, source, ndim, dtype)) return false;
    }
    sample.holder = Holder::Array;
  }
  if (ndim == 0) source.shape[0] = 1;
  if (ndim > 0) source.shape[0] = std::min(source.shape[0], layout_.max_length);

  if (index > 0) return ndim == ndim_ && dtype == dtype_ && same(device, device_);
  ndim_ = ndim;
  dtype_ = dtype;
  device_ = device;
  return true;
}

bool Column::take_shape(const cpu::StridedSource& source, bool first) {
  flat_ = flat_ && is_contiguous(source.shape, source.strides, ndim_, element_size());
  if (first) {
    std::copy_n(source.shape, ndim_, shape_);
    return true;
  }
  for (int d = 1; d < ndim_; ++d) {
    if (source.shape[d] == shape_[d]) continue;
    if (layout_.join != Join::PadAll) return false;
    shape_[d] = std::max(shape_[d], source.shape[d]);
    flat_ = false;
  }
  if (ndim_ == 0) return true;
  if (layout_.join == Join::Stack) return source.shape[0] == shape_[0];
  if (layout_.join == Join::Concatenate) {
    return !__builtin_add_overflow(shape_[0], source.shape[0], &shape_[0]);
  }
  shape_[0] = std::max(shape_[0], source.shape[0]);
  return true;
}

bool Column::settle_shape() {
  if (ndim_ == 0) {
    shape_[0] = 1;
    return layout_.takes_scalars;
  }
  // On a GPU there is only the kernel for flat samples.
  if (layout_.join == Join::Concatenate) return on_cpu();
  if (!on_cpu() && !flat_) return false;
  shape_[0] = std::min(shape_[0], layout_.max_length);
  if (layout_.multiple_of == 1) return true;
  const int64_t missing =
      (layout_.multiple_of - shape_[0] % layout_.multiple_of) % layout_.multiple_of;
  return !__builtin_add_overflow(shape_[0], missing, &shape_[0]);
}

Column::Sizes Column::result_sizes() const {
  Sizes sizes{};
  const bool gains_dim = ndim_ == 0 || layout_.join != Join::Concatenate;
  sizes.count = ndim_ + gains_dim;
  sizes.values[0] = samples_.size();
  std::copy_n(shape_, ndim_, sizes.values + gains_dim);
  if (gains_dim && ndim_ > 0 && !layout_.batch_first) std::swap(sizes.values[0], sizes.values[1]);
  return sizes;
}

py::tuple Column::shape() const {
  const Sizes sizes = result_sizes();
  return to_tuple(sizes.values, sizes.count);
}

py::handle Column::dtype() const {
  return find_torch_dtype(dtype_);
}

py::object Column::device() const {
  if (on_cpu()) return py::reinterpret_borrow<py::object>(cpu_device);
  return samples_[0].object.attr("device");
}

py::object Column::allocate() const {
  const Sizes sizes = result_sizes();
  Sizes strides = sizes;
  uint64_t stride = 1;  // if this wraps, torch refuses the sizes
  for (int d = sizes.count - 1; d >= 0; --d) {
    strides.values[d] = stride;
    stride *= std::max<int64_t>(sizes.values[d], 1);
  }
  // Through Python, so that running out of memory raises torch's own exception. Of its factories
  // this has the quickest arguments to parse.
  const py::object held[] = {to_tuple(sizes.values, sizes.count),
                             to_tuple(strides.values, sizes.count), device()};
  PyObject* arguments[] = {held[0].ptr(), held[1].ptr(), dtype().ptr(), held[2].ptr()};
  PyObject* out = PyObject_Vectorcall(empty_strided.ptr(), arguments, 2, dtype_and_device.ptr());
  if (!out) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(out);
}

std::vector<int64_t> Column::lengths() const {
  std::vector<int64_t> result;
  for (const cpu::StridedSource& source : sources_) result.push_back(source.shape[0]);
  return result;
}

bool Column::is_unchanged(size_t index) const {
  const Sample& sample = samples_[index];
  const cpu::StridedSource& source = sources_[index];
  if (sample.holder == Holder::Tensor) {
    return still_holds(sample.object.ptr(), source.data, sample.span);
  }
  cpu::StridedSource now;
  int ndim = 0;
  DLDataType dtype;
  if (!read_array(sample.object, now, ndim, dtype)) return false;
  if (ndim > 0) now.shape[0] = std::min(now.shape[0], layout_.max_length);
  return now.data == source.data && ndim == ndim_ && dtype == dtype_ &&
         std::equal(now.shape, now.shape + ndim, source.shape) &&
         std::equal(now.strides, now.strides + ndim, source.strides);
}

void Column::write(py::handle out, std::string_view fill) const {
  const ProfiledScope profiled("pyutils::pad");
  const Sizes sizes = result_sizes();
  DLTensor target;
  if (!read_tensor(out.ptr(), target) || target.dtype != dtype_ || !same(target.device, device_) ||
      !std::equal(sizes.values, sizes.values + sizes.count, target.shape,
                  target.shape + target.ndim) ||
      !is_contiguous(target.shape, target.strides, target.ndim, 1)) {
    throw std::invalid_argument("out must be a contiguous tensor like the column");
  }
  if (!fill.empty() && static_cast<int64_t>(fill.size()) != element_size()) {
    throw std::invalid_argument("fill must be one element");
  }
  Fill pattern = {};
  for (size_t i = 0; !fill.empty() && i < sizeof(pattern); i += fill.size()) {
    std::memcpy(pattern + i, fill.data(), fill.size());
  }
  const int64_t bytes = span_in_bytes(target);
  if (bytes == 0) return;

  char* data = static_cast<char*>(target.data);
  if (samples_[0].holder != Holder::Numbers) return write_buffers(data, pattern, bytes);
  const NumberTarget numbers{dtype_, ndim_, shape_, layout_.pad_left, pattern};
  const int64_t sample_bytes = bytes / samples_.size();
  for (size_t i = 0; i < samples_.size(); ++i, data += sample_bytes) {
    PyObject* sample = samples_[i].object.ptr();
    if (!write_numbers(sample, sources_[i].shape[0], numbers, data)) report_change(i);
  }
}

void Column::write_buffers(char* out, const Fill& fill, int64_t bytes) const {
  const int64_t count = samples_.size();
  for (int64_t i = 0; i < count; ++i) {
    if (!is_unchanged(i)) report_change(i);
  }
  const Kernels& kernels = on_cpu() ? cpu_kernels() : cuda_kernels();
  std::optional<py::gil_scoped_release> released;
  if (bytes >= kBytesWorthReleasingGil) released.emplace();

  const bool end_to_end = ndim_ > 0 && layout_.join == Join::Concatenate;
  if (flat_ && !end_to_end) {
    std::vector<PadSource> flat(count);
    for (int64_t i = 0; i < count; ++i) flat[i] = {sources_[i].data, sources_[i].shape[0]};
    PadArgs args{flat.data(),
                 count,
                 out,
                 shape_[0],
                 bytes / (count * shape_[0]),
                 layout_.batch_first,
                 layout_.pad_left,
                 {},
                 element_size()};
    std::memcpy(args.fill, fill, sizeof(fill));
    kernels.pad(args, device_.device_id);
    return;
  }
  using cpu::Arrangement;
  const Arrangement arrangement = end_to_end            ? Arrangement::EndToEnd
                                  : layout_.batch_first ? Arrangement::BatchFirst
                                                        : Arrangement::StepsFirst;
  cpu::pad_strided({sources_.data(), count, ndim_, shape_, out, arrangement, layout_.pad_left, fill,
                    element_size()});
}

}  // namespace pyutils
