// The direct path to the cross-entropy kernels, which small calls notice. It takes only tensors
// that are already in the op's form. Anything else is left to Python, which converts it or names
// the fault.
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "ops/backend.h"
#include "ops/loss_arguments.h"
#include "python/bindings.h"
#include "python/profiler.h"
#include "python/tensor_reader.h"

namespace py = pybind11;

namespace pyutils {
namespace {

using Shape = std::span<const int64_t>;

constexpr DLDataType kInt64{kDLInt, 64, 1};

// Kept for the life of the process.
py::handle empty_strided;
py::handle dtype_and_device;

std::optional<DType> floating_dtype(DLDataType dtype) {
  if (dtype.code == kDLBfloat) return DType::BFloat16;
  if (dtype.code != kDLFloat) return std::nullopt;
  return dtype.bits == 64 ? DType::Float64 : dtype.bits == 32 ? DType::Float32 : DType::Float16;
}

bool has_shape(const DLTensor& tensor, Shape shape) {
  return std::ranges::equal(Shape(tensor.shape, tensor.ndim), shape);
}

bool is_contiguous(const DLTensor& tensor) {
  int64_t stride = 1;
  for (int d = tensor.ndim - 1; d >= 0; stride *= tensor.shape[d--]) {
    if (tensor.shape[d] != 1 && tensor.strides[d] != stride) return false;
  }
  return true;
}

// Reads the tensors of one call. Each method returns false for a tensor that it cannot take.
class Call {
 public:
  bool read_logits(py::handle object, double softcap, Logits& args) {
    DLTensor logits;
    if (!read_tensor(object.ptr(), logits) || logits.ndim < 2 || logits.ndim > 3) return false;
    const std::optional<DType> dtype = floating_dtype(logits.dtype);
    if (!dtype || span_in_bytes(logits) == 0) return false;
    std::copy_n(logits.shape, logits.ndim, sizes_);
    dims_ = logits.ndim;
    device_ = logits.device;
    dtype_ = logits.dtype;
    accumulator_ = {kDLFloat, static_cast<uint8_t>(*dtype == DType::Float64 ? 64 : 32), 1};
    args = describe_logits(logits.data, *dtype, logits.shape, logits.strides, dims_, softcap);
    return true;
  }

  bool read_target(py::handle object, CrossEntropyInput& args) const {
    DLTensor target;
    if (!read(object, target)) return false;
    if (target.dtype == kInt64) {
      args.target = static_cast<const int64_t*>(target.data);
      return has_shape(target, rows()) && is_contiguous(target);
    }
    const std::optional<DType> dtype = floating_dtype(target.dtype);
    if (!dtype || !suits_as_probabilities(*dtype, args) || !has_shape(target, shape()))
      return false;
    args.probabilities = target.data;
    args.probability_dtype = *dtype;
    args.probability_strides = row_strides(target.strides, dims_);
    return !records_gradient(object.ptr(), target.dtype);
  }

  // An "acc" array, or None.
  bool read_array(py::handle object, Shape shape, const void*& data) const {
    if (object.is_none()) return true;
    DLTensor array;
    if (!read(object, array) || !(array.dtype == accumulator_)) return false;
    data = array.data;
    return has_shape(array, shape) && is_contiguous(array) &&
           !records_gradient(object.ptr(), array.dtype);
  }

  bool read_gradient(py::handle object, CrossEntropyBackward& args) const {
    DLTensor grad;
    if (!read(object, grad) || !(grad.dtype == dtype_) || !has_shape(grad, shape())) return false;
    args.grad_logits = grad.data;
    args.grad_strides = row_strides(grad.strides, dims_);
    return true;
  }

  // A new "acc" tensor of up to two dimensions. It is made through Python, so that running out of
  // memory raises torch's own exception. Of its factories this has the quickest arguments to parse.
  py::object allocate(py::handle device, Shape shape, void*& data) const {
    const py::tuple sizes(shape.size()), strides(shape.size());
    for (size_t d = 0; d < shape.size(); ++d) {
      sizes[d] = shape[d];
      strides[d] = d + 1 < shape.size() ? shape.back() : 1;
    }
    PyObject* arguments[] = {sizes.ptr(), strides.ptr(), find_torch_dtype(accumulator_).ptr(),
                             device.ptr()};
    const auto result = py::reinterpret_steal<py::object>(
        PyObject_Vectorcall(empty_strided.ptr(), arguments, 2, dtype_and_device.ptr()));
    if (!result) throw py::error_already_set();
    DLTensor tensor;
    if (!read(result, tensor) || !(tensor.dtype == accumulator_) || !has_shape(tensor, shape)) {
      throw std::runtime_error("cross_entropy: torch.empty_strided gave an unexpected tensor");
    }
    data = tensor.data;
    return result;
  }

  // An "acc" array that lasts as long as this object. On the CPU, that needs no tensor.
  void* temporary(py::handle device, int64_t count) {
    if (!is_cuda()) return heap_.emplace_back(new char[count * accumulator_.bits / 8]).get();
    void* data = nullptr;
    if (count > 0) tensors_.push_back(allocate(device, {&count, 1}, data));
    return data;
  }

  template <class Args>
  void run(const char* name, void (*Kernels::*kernel)(const Args&, int), const Args& args) const {
    const ProfiledScope profiled(name);
    const Kernels& kernels = is_cuda() ? cuda_kernels() : cpu_kernels();
    const py::gil_scoped_release released;
    (kernels.*kernel)(args, device_.device_id);
  }

  bool is_cuda() const { return device_.device_type == kDLCUDA; }
  Shape shape() const { return {sizes_, dims_}; }
  Shape rows() const { return shape().first(dims_ - 1); }
  Shape classes() const { return shape().last(1); }

 private:
  bool read(py::handle object, DLTensor& tensor) const {
    return read_tensor(object.ptr(), tensor) && tensor.device.device_type == device_.device_type &&
           tensor.device.device_id == device_.device_id;
  }

  int64_t sizes_[3];
  size_t dims_;
  DLDevice device_;
  DLDataType dtype_;
  DLDataType accumulator_;
  std::vector<std::unique_ptr<char[]>> heap_;
  std::vector<py::object> tensors_;
};

// The op's three results, or None. Unless `for_backward`, the last two are None.
py::object try_cross_entropy(py::handle logits, py::handle target, py::handle class_weight,
                             py::handle token_weight, py::handle normalizer, int64_t ignore_index,
                             int64_t reduction, double smoothing, double z_loss, double softcap,
                             bool skip_masked, py::handle device, bool for_backward) {
  CrossEntropyForward args{};
  Call call;
  if (reduction < 0 || reduction > 2 || !call.read_logits(logits, softcap, args) ||
      !call.read_target(target, args) ||
      !call.read_array(class_weight, call.classes(), args.class_weight) ||
      !call.read_array(token_weight, call.rows(), args.token_weight) ||
      !call.read_array(normalizer, {}, args.normalizer)) {
    return py::none();
  }
  args.skip_masked = skip_masked;
  set_options(args, ignore_index, reduction, smoothing, z_loss);

  py::object loss, coefficients = py::none(), denominator = py::none();
  if (args.reduction == Reduction::None) {
    loss = call.allocate(device, call.rows(), args.row_loss);
  } else {
    loss = call.allocate(device, {}, args.loss);
    args.row_loss = call.temporary(device, args.rows);
  }
  if (for_backward) {
    const int64_t shape[] = {4, args.rows};
    coefficients = call.allocate(device, shape, args.coefficients);
    denominator = call.allocate(device, {}, args.denominator);
  } else {
    args.coefficients = call.temporary(device, 4 * args.rows);
    args.denominator = call.temporary(device, 1);
  }
  if (call.is_cuda()) args.scratch = call.temporary(device, scratch_size(args.rows, args.classes));
  call.run("pyutils::cross_entropy", &Kernels::cross_entropy_forward, args);
  return py::make_tuple(loss, coefficients, denominator);
}

// Fills `grad_logits` and returns true, or changes nothing and returns false.
bool try_cross_entropy_backward(py::handle grad_logits, py::handle logits, py::handle grad_loss,
                                py::handle target, py::handle class_weight, py::handle coefficients,
                                py::handle denominator, double softcap, bool skip_masked) {
  CrossEntropyBackward args{};
  Call call;
  if (!call.read_logits(logits.is_none() ? grad_logits : logits, softcap, args)) return false;
  const int64_t saved_shape[] = {4, args.rows};
  args.grad_loss_stride = !call.read_array(grad_loss, {}, args.grad_loss);
  if ((args.grad_loss_stride && !call.read_array(grad_loss, call.rows(), args.grad_loss)) ||
      !call.read_gradient(grad_logits, args) || !call.read_target(target, args) ||
      !call.read_array(class_weight, call.classes(), args.class_weight) ||
      !call.read_array(coefficients, saved_shape, args.coefficients) ||
      !call.read_array(denominator, {}, args.denominator) ||
      !(args.grad_loss && args.coefficients && args.denominator)) {
    return false;
  }
  args.skip_masked = skip_masked;
  call.run("pyutils::cross_entropy_backward_", &Kernels::cross_entropy_backward, args);
  return true;
}

}  // namespace

void bind_cross_entropy(py::module_& module) {
  empty_strided = py::object(py::module_::import("torch").attr("empty_strided")).release();
  const auto interned = [](const char* name) {
    return py::reinterpret_steal<py::str>(PyUnicode_InternFromString(name));
  };
  dtype_and_device = py::make_tuple(interned("dtype"), interned("device")).release();
  module.def("try_cross_entropy", try_cross_entropy);
  module.def("try_cross_entropy_backward", try_cross_entropy_backward);
}

}  // namespace pyutils
