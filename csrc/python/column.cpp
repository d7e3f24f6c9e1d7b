#include "python/column.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>

#include "ops/backend.h"
#include "python/array_reader.h"
#include "python/cast.h"
#include "python/number_reader.h"
#include "python/profiler.h"
#include "python/tensor_reader.h"

namespace py = pybind11;

namespace pyutils {
namespace {

// Other threads may keep the GIL for milliseconds, so a short copy does not let go of it.
constexpr int64_t kBytesWorthReleasingGil = 1 << 20;

// Python casts a larger sample, on all threads, and reports a lack of memory in torch's way.
constexpr double kMaxCastElements = 1 << 24;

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

std::optional<DLDataType> Column::find_dtype(py::handle dtype) {
  for (const uint8_t code : {kDLInt, kDLFloat, kDLBool, kDLBfloat, kDLUInt}) {
    for (const uint8_t bits : {64, 32, 16, 8}) {
      const DLDataType found{code, bits, 1};
      const bool is_real = dispatch_real(found, [](auto) { return true; });
      if (is_real && find_torch_dtype(found).is(dtype)) return found;
    }
  }
  return std::nullopt;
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

bool Column::settle_dim() {
  if (ndim_ == 0) return true;
  if (layout_.dim < -ndim_ || layout_.dim >= ndim_) return false;
  dim_ = layout_.dim < 0 ? layout_.dim + ndim_ : layout_.dim;
  return true;
}

bool Column::read_numbers() {
  NumberBox box{.max_volume = kMaxListValues / std::ssize(samples_)};
  for (const Sample& sample : samples_) {
    PyObject* object = sample.object.ptr();
    if (PyTuple_Check(object) || (PyList_CheckExact(object) && !layout_.is_general())) return false;
    if (!box.add(object)) return false;
  }
  ndim_ = box.ndim;
  if (ndim_ != box.list_dims || !settle_dim()) return false;
  std::copy_n(box.shape, ndim_, shape_);
  shape_[dim_] = std::min(shape_[dim_], layout_.max_length);

  dtype_ = box.kind == NumberKind::Bool  ? DLDataType{kDLBool, 8, 1}
           : box.kind == NumberKind::Int ? DLDataType{kDLInt, 64, 1}
                                         : DLDataType{kDLFloat, 64, 1};
  const bool changes_dtype = layout_.dtype && *layout_.dtype != dtype_;
  int64_t total = 0;
  for (const Sample& sample : samples_) {
    if (changes_dtype && !numbers_fit(sample.object.ptr(), *layout_.dtype)) return false;
    const int64_t length = ndim_ == 0 ? 1 : longest_list(sample.object.ptr(), dim_);
    total += sources_.emplace_back().shape[dim_] = std::min(length, layout_.max_length);
  }
  if (layout_.is_end_to_end()) shape_[0] = total;

  if (layout_.dtype) {
    dtype_ = *layout_.dtype;
  } else if (box.kind == NumberKind::Float && layout_.is_general()) {
    const std::optional<DLDataType> wanted = find_dtype(get_default_dtype());
    if (!wanted) return false;
    dtype_ = *wanted;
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
    sample.start = tensor.data;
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
  if (index == 0) {
    ndim_ = ndim;
    dtype_ = layout_.dtype.value_or(dtype);
    device_ = device;
    if (!settle_dim()) return false;
  }
  if (ndim != ndim_ || !same(device, device_)) return false;
  cut(source);
  return dtype == dtype_ || (layout_.dtype && on_cpu() && cast(index, dtype));
}

void Column::cut(cpu::StridedSource& source) const {
  if (ndim_ == 0) source.shape[0] = 1;
  const int64_t excess = source.shape[dim_] - layout_.max_length;
  if (ndim_ == 0 || excess <= 0) return;
  source.shape[dim_] = layout_.max_length;
  if (layout_.cut_left) source.data += excess * source.strides[dim_];
}

// Done while reading, so that Python can still be asked to name a value that does not fit.
bool Column::cast(size_t index, DLDataType from) {
  cpu::StridedSource& source = sources_[index];
  double elements = 1;
  for (int d = 0; d < ndim_; ++d) elements *= std::max<int64_t>(source.shape[d], 1);
  // Asking about a gradient may have run Python code since the sample was read.
  const Sample& sample = samples_[index];
  const bool gone = sample.holder == Holder::Tensor &&
                    !still_holds(sample.object.ptr(), sample.start, sample.span);
  if (gone || elements > kMaxCastElements) return false;

  char* data = casts_.emplace_back(new char[static_cast<int64_t>(elements) * element_size()]).get();
  if (!cast_elements(source, ndim_, from, dtype_, data)) return false;
  samples_[index].holder = Holder::Cast;
  source.data = data;
  for (int64_t d = ndim_ - 1, stride = element_size(); d >= 0; stride *= source.shape[d--]) {
    source.strides[d] = stride;
  }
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
    if (!layout_.is_general()) return false;
    shape_[d] = std::max(shape_[d], source.shape[d]);
    flat_ = false;
  }
  if (ndim_ == 0) return true;
  if (layout_.join == Join::Stack) return source.shape[0] == shape_[0];
  if (layout_.is_end_to_end()) {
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
  if (layout_.multiple_of > 1) {
    int64_t& length = shape_[dim_];
    const int64_t missing =
        (layout_.multiple_of - length % layout_.multiple_of) % layout_.multiple_of;
    if (__builtin_add_overflow(length, missing, &length)) return false;
    flat_ = flat_ && (dim_ == 0 || missing == 0);
  }
  flat_ = flat_ && !layout_.is_end_to_end();
  return flat_ || on_cpu();  // on a GPU there is only the kernel for flat samples
}

Column::Sizes Column::result_sizes() const {
  Sizes sizes{};
  const bool one_row = ndim_ > 0 && layout_.join == Join::Pack;
  const bool gains_dim = ndim_ == 0 || one_row || !layout_.is_end_to_end();
  sizes.count = ndim_ + gains_dim;
  sizes.values[0] = one_row ? 1 : samples_.size();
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
  for (const cpu::StridedSource& source : sources_) result.push_back(source.shape[dim_]);
  return result;
}

bool Column::is_unchanged(size_t index) const {
  const Sample& sample = samples_[index];
  const cpu::StridedSource& source = sources_[index];
  if (sample.holder == Holder::Cast) return true;
  if (sample.holder == Holder::Tensor) {
    return still_holds(sample.object.ptr(), sample.start, sample.span);
  }
  cpu::StridedSource now;
  int ndim = 0;
  DLDataType dtype;
  if (!read_array(sample.object, now, ndim, dtype) || ndim != ndim_) return false;
  cut(now);
  return now.data == source.data && dtype == dtype_ &&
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
  if (samples_[0].holder == Holder::Numbers) return write_lists(data, pattern, bytes);
  write_buffers(data, pattern, bytes);
}

void Column::write_lists(char* out, const Fill& fill, int64_t bytes) const {
  int64_t shape[cpu::kMaxPadDims];
  std::copy_n(shape_, cpu::kMaxPadDims, shape);
  const NumberTarget target{
      dtype_, ndim_, shape, dim_, layout_.max_length, layout_.cut_left, layout_.pad_left, fill};
  const bool end_to_end = ndim_ > 0 && layout_.is_end_to_end();
  const size_t count = samples_.size();
  const int64_t step_bytes = bytes / shape_[0] / (end_to_end ? 1 : count);
  int64_t written = 0;
  for (size_t i = 0; i < count; ++i, written += shape[0]) {
    // End to end, the last sample takes whatever padding there is.
    if (end_to_end) shape[0] = i + 1 < count ? sources_[i].shape[0] : shape_[0] - written;
    if (!write_numbers(samples_[i].object.ptr(), target, out + written * step_bytes)) {
      report_change(i);
    }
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

  if (flat_) {
    std::vector<PadSource> flat(count);
    for (int64_t i = 0; i < count; ++i) flat[i] = {sources_[i].data, sources_[i].shape[0]};
    PadArgs args{flat.data(),
                 count,
                 out,
                 shape_[0],
                 bytes / (count * shape_[0]),
                 layout_.batch_first,
                 layout_.pad_left && dim_ == 0,
                 {},
                 element_size()};
    std::memcpy(args.fill, fill, sizeof(fill));
    kernels.pad(args, device_.device_id);
    return;
  }
  using cpu::Arrangement;
  const Arrangement arrangement = layout_.is_end_to_end() ? Arrangement::EndToEnd
                                  : layout_.batch_first   ? Arrangement::BatchFirst
                                                          : Arrangement::StepsFirst;
  cpu::pad_strided({sources_.data(), count, ndim_, shape_, out, arrangement,
                    layout_.pad_left ? dim_ : -1, fill, element_size()});
}

}  // namespace pyutils
