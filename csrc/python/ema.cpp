// The direct path to the EMA kernel, for the usual case. Anything else is left to Python, which
// names the fault or takes the op.
#include <pybind11/stl.h>

#include <algorithm>
#include <bit>
#include <optional>
#include <string_view>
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

// Sums up the dtypes, devices and layouts of some tensors. By it, a caller that has approved of
// them once learns that they are as they were. No memory access relies on it.
class Digest {
 public:
  void add(const DLTensor& tensor) {
    const uint64_t device = tensor.device.device_type << 16 | tensor.device.device_id;
    uint64_t own = mix(tensor.ndim, device << 16 | tensor.dtype.code << 8 | tensor.dtype.bits);
    for (int d = 0; d < tensor.ndim; ++d) own = mix(mix(own, tensor.shape[d]), tensor.strides[d]);
    value_ = mix(value_, own);
  }
  uint64_t value() const { return value_; }

 private:
  static uint64_t mix(uint64_t state, uint64_t word) {
    return std::rotl(state * 0x9e3779b97f4a7c15, 29) ^ word;
  }
  uint64_t value_ = 1;
};

// Calls use(index, average, source) on each pair. False if that is, or a tensor cannot be read.
template <class Use>
bool read_pairs(const py::tuple& averages, const py::tuple& sources, Digest& digest, Use use) {
  const size_t count = averages.size();
  if (sources.size() != count) return false;
  const auto read = [&](const py::tuple& tensors, size_t index, DLTensor& tensor) {
    prefetch_tensor(PyTuple_GET_ITEM(tensors.ptr(), std::min(index + 4, count - 1)));
    if (!read_tensor(PyTuple_GET_ITEM(tensors.ptr(), index), tensor)) return false;
    digest.add(tensor);
    return true;
  };
  for (size_t i = 0; i < count; ++i) {
    DLTensor average, source;
    if (!read(averages, i, average) || !read(sources, i, source) || !use(i, average, source)) {
      return false;
    }
  }
  return true;
}

std::optional<uint64_t> ema_digest(const py::tuple& averages, const py::tuple& sources) {
  Digest digest;
  if (!read_pairs(averages, sources, digest, [](const auto&...) { return true; }))
    return std::nullopt;
  return digest.value();
}

bool is_on(const DLTensor& tensor, DLDevice device) {
  return tensor.device.device_type == device.device_type &&
         tensor.device.device_id == device.device_id;
}

std::optional<EmaPair> make_pair(const DLTensor& a, const DLTensor& s) {
  const auto average = describe(a);
  const auto source = describe(s);
  if (!average || !source || average->parts != source->parts) return std::nullopt;
  const bool copied = average->dtype == DType::Byte || source->dtype == DType::Byte;
  if (copied && a.dtype.code != s.dtype.code) return std::nullopt;
  return pair_up(*average, *source);
}

// Takes a tuple of floats, or a float64 vector on `device`. Returns their number, or 0 if not.
size_t read_decays(py::handle decays, DLDevice device, EmaArgs& args) {
  if (py::isinstance<py::tuple>(decays)) {
    size_t count = 0;
    for (const py::handle decay : decays) {
      if (count == kMaxDecays) return 0;
      args.decays[count++] = decay.cast<double>();
    }
    return count;
  }
  DLTensor vector;
  if (!read_tensor(decays.ptr(), vector) || !is_on(vector, device)) return 0;
  if (vector.dtype != DLDataType{kDLFloat, 64, 1} || vector.ndim != 1) return 0;
  if (vector.shape[0] > 1 && vector.strides[0] != 1) return 0;
  args.device_decays = static_cast<const double*>(vector.data);
  return vector.shape[0];
}

// Updates every average and returns true, or changes nothing and returns false.
// `decay_indices` has a byte for each pair, or none if they all take the first decay.
bool try_ema_update(const py::tuple& averages, const py::tuple& sources, py::handle decays,
                    std::string_view decay_indices, int cuda_device,
                    std::optional<uint64_t> expected_digest) {
  const DLDevice device = cuda_device < 0 ? DLDevice{kDLCPU, 0} : DLDevice{kDLCUDA, cuda_device};
  std::vector<EmaPair> pairs(averages.size());
  if (!decay_indices.empty() && decay_indices.size() != pairs.size()) return false;
  EmaArgs args{pairs.data(), static_cast<int64_t>(pairs.size()), {}, nullptr};
  const size_t decay_count = read_decays(decays, device, args);

  const auto add_pair = [&](size_t i, const DLTensor& average, const DLTensor& source) {
    const auto pair = make_pair(average, source);
    if (!pair || !is_on(average, device) || !is_on(source, device)) return false;
    pairs[i] = *pair;
    if (!decay_indices.empty()) pairs[i].decay_index = decay_indices[i];
    return pairs[i].decay_index < decay_count;
  };
  Digest digest;
  if (!read_pairs(averages, sources, digest, add_pair)) return false;
  if (expected_digest.value_or(digest.value()) != digest.value()) return false;
  if (has_overlap(pairs)) return false;
  // Now, while the tensors are in cache. The kernel is about to push them out.
  increment_version(averages);

  const ProfiledScope profiled("pyutils::ema_update_");
  const Kernels& kernels = cuda_device < 0 ? cpu_kernels() : cuda_kernels();
  const py::gil_scoped_release released;
  kernels.ema_update(args, cuda_device);
  return true;
}

}  // namespace

void bind_ema(py::module_& module) {
  increment_version =
      py::object(py::module_::import("torch.autograd.graph").attr("increment_version")).release();
  module.def("ema_digest", ema_digest);
  module.def("try_ema_update", try_ema_update);
}

}  // namespace pyutils
