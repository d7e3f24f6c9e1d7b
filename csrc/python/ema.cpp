// The short road to the EMA kernel, for the usual case. Anything else is left to Python, which
// names the fault or takes the op.
#include <pybind11/stl.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "ops/backend.h"
#include "ops/ema_pairs.h"
#include "python/bindings.h"
#include "python/profiler.h"
#include "python/tensor_reader.h"

namespace py = pybind11;

namespace pyutils {
namespace {

py::handle increment_version;  // kept for the life of the process

std::optional<DType> floating_dtype(uint8_t code, int bits) {
  if (code == kDLBfloat) return DType::BFloat16;
  if (code != kDLFloat && code != kDLComplex) return std::nullopt;
  const int real_bits = code == kDLComplex ? bits / 2 : bits;
  return real_bits == 64 ? DType::Float64 : real_bits == 32 ? DType::Float32 : DType::Float16;
}

std::optional<EmaOperand> describe(const DLTensor& tensor) {
  const auto [code, bits, lanes] = tensor.dtype;
  const size_t ndim = tensor.ndim;
  EmaOperand operand{
      tensor.data, {tensor.shape, ndim}, {tensor.strides, ndim}, DType::Byte, bits / 8};
  if (const auto dtype = floating_dtype(code, bits)) {
    operand.dtype = *dtype;
    operand.parts = code == kDLComplex ? 2 : 1;
  } else if ((code != kDLInt && code != kDLUInt && code != kDLBool) || bits < 8) {
    return std::nullopt;
  }
  return operand;
}

// What an EMA object wants its floating-point averages to be.
struct DTypeRule {
  bool enforced;
  std::optional<DType> fixed;  // otherwise the source's, but at least Float32

  bool allows(DType average, DType source) const {
    return !enforced ||
           average == fixed.value_or(source == DType::Float64 ? source : DType::Float32);
  }
};

std::optional<EmaPair> read_pair(PyObject* average_object, PyObject* source_object, DLDevice device,
                                 const DTypeRule& rule) {
  DLTensor a, s;
  if (!read_tensor(average_object, a) || !read_tensor(source_object, s)) return std::nullopt;
  for (const DLDevice& at : {a.device, s.device}) {
    // CPU tensors have no meaningful index.
    if (at.device_type != device.device_type) return std::nullopt;
    if (at.device_type == kDLCUDA && at.device_id != device.device_id) return std::nullopt;
  }
  const auto average = describe(a);
  const auto source = describe(s);
  if (!average || !source || average->parts != source->parts) return std::nullopt;
  const bool copied = average->dtype == DType::Byte || source->dtype == DType::Byte;
  if (copied ? a.dtype.code != s.dtype.code : !rule.allows(average->dtype, source->dtype)) {
    return std::nullopt;
  }
  return pair_up(*average, *source);
}

// Updates every average and returns true, or changes nothing and returns false.
// The last `copy_last` pairs get a decay of 0.
bool try_ema_update(const py::tuple& averages, const py::tuple& sources, double decay,
                    int64_t copy_last, int cuda_device, bool enforce_dtype,
                    std::optional<DType> dtype) {
  const auto count = static_cast<int64_t>(averages.size());
  if (averages.size() != sources.size() || copy_last < 0 || copy_last > count) return false;
  const DLDevice device{cuda_device < 0 ? kDLCPU : kDLCUDA, cuda_device};
  std::vector<EmaPair> pairs(count);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t ahead = std::min(i + 4, count - 1);
    prefetch_tensor(PyTuple_GET_ITEM(averages.ptr(), ahead));
    prefetch_tensor(PyTuple_GET_ITEM(sources.ptr(), ahead));
    const auto pair = read_pair(PyTuple_GET_ITEM(averages.ptr(), i),
                                PyTuple_GET_ITEM(sources.ptr(), i), device, {enforce_dtype, dtype});
    if (!pair) return false;
    pairs[i] = *pair;
  }
  if (has_overlap(pairs)) return false;
  // Now, while the tensors are in cache. The kernel is about to push them out.
  increment_version(averages);

  const ProfiledScope profiled("pyutils::ema_update_");
  const Kernels& kernels = cuda_device < 0 ? cpu_kernels() : cuda_kernels();
  const py::gil_scoped_release released;
  const int64_t averaged = count - copy_last;
  kernels.ema_update({pairs.data(), averaged, decay, nullptr}, cuda_device);
  if (copy_last > 0) kernels.ema_update({&pairs[averaged], copy_last, 0, nullptr}, cuda_device);
  return true;
}

}  // namespace

void bind_ema(py::module_& module) {
  py::enum_<DType>(module, "DType", py::module_local())
      .value("float64", DType::Float64)
      .value("float32", DType::Float32)
      .value("bfloat16", DType::BFloat16)
      .value("float16", DType::Float16);
  increment_version =
      py::object(py::module_::import("torch.autograd.graph").attr("increment_version")).release();
  module.def("try_ema_update", try_ema_update);
}

}  // namespace pyutils
