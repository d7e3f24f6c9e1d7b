#include "python/tensor_reader.h"

#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <array>
#include <cstring>
#include <optional>
#include <stdexcept>

namespace py = pybind11;

namespace pyutils {
namespace {

struct KnownDType {
  const char* name = nullptr;
  uint8_t code = 0;
  uint8_t bits = 0;
  py::handle object = {};
};

KnownDType known_dtypes[] = {
    {"bool", kDLBool, 8},
    {"int8", kDLInt, 8},
    {"int16", kDLInt, 16},
    {"int32", kDLInt, 32},
    {"int64", kDLInt, 64},
    {"uint8", kDLUInt, 8},
    {"uint16", kDLUInt, 16},
    {"uint32", kDLUInt, 32},
    {"uint64", kDLUInt, 64},
    {"bfloat16", kDLBfloat, 16},
    {"float16", kDLFloat, 16},
    {"float32", kDLFloat, 32},
    {"float64", kDLFloat, 64},
    {"complex64", kDLComplex, 64},
    {"complex128", kDLComplex, 128},
    {"float8_e4m3fn", kDLFloat8_e4m3fn, 8},
    {"float8_e5m2", kDLFloat8_e5m2, 8},
};

// The references are kept for the life of the process. Until they are set, no tensor is ordinary.
py::handle tensor_type;
py::handle parameter_type;
py::handle requires_grad;
std::array<KnownDType, 64> dtypes;  // by torch's number for each

const int32_t kCpu = aoti_torch_device_type_cpu();
const int32_t kCuda = aoti_torch_device_type_cuda();
constexpr size_t kImplBytes = 208;  // the limit that torch asserts on the size of a TensorImpl

// torch has this from 2.14, which is later than the ABI that we build for.
const auto tensor_from_pyobject = reinterpret_cast<AOTITorchError (*)(void*, AtenTensorHandle*)>(
    dlsym(RTLD_DEFAULT, "torch_tensor_from_pyobject"));

py::handle ask_for_keys;
uint64_t harmless_keys = 0;
// Where a TensorImpl keeps its dispatch keys. Asking Python takes longer than reading all the rest.
std::optional<size_t> key_set_offset;
bool forges_handles = false;

template <class T>
T peek(const void* object, size_t offset) {
  T value;
  std::memcpy(&value, static_cast<const char*>(object) + offset, sizeof(T));
  return value;
}

void* impl_of(PyObject* tensor) {
  return peek<void*>(tensor, sizeof(PyObject));
}

// A forged handle is the address of a pointer to the TensorImpl, which is what an at::Tensor
// holds. That saves an allocation for each tensor, but torch does not promise it.
class Handle {
 public:
  explicit Handle(PyObject* tensor) {
    if (forges_handles) {
      impl_ = impl_of(tensor);
      handle_ = reinterpret_cast<AtenTensorHandle>(&impl_);
    } else if (tensor_from_pyobject(tensor, &handle_) != AOTI_TORCH_SUCCESS) {
      throw std::runtime_error("torch gave no handle for a tensor");
    }
  }
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() {
    if (!impl_) aoti_torch_delete_tensor_object(handle_);
  }

  // Zero if torch has no answer.
  template <class T>
  T get(AOTITorchError (*getter)(AtenTensorHandle, T*)) {
    T value{};
    getter(handle_, &value);
    return value;
  }

  const KnownDType* dtype() {
    const size_t number = get(aoti_torch_get_dtype);
    return number < dtypes.size() && dtypes[number].name ? &dtypes[number] : nullptr;
  }

  // A tensor keeps its shape and offset when its storage is freed or shrunk.
  bool storage_covers(const void* data, int64_t span, const KnownDType& dtype) {
    const int64_t offset = get(aoti_torch_get_storage_offset) * (dtype.bits / 8);
    const bool has_memory = data && reinterpret_cast<intptr_t>(data) != offset;
    return has_memory && span <= get(aoti_torch_get_storage_size) - offset;
  }

 private:
  void* impl_ = nullptr;
  AtenTensorHandle handle_ = nullptr;
};

// A subclass may give its memory any meaning.
bool is_ordinary(PyObject* object) {
  const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  return type == tensor_type.ptr() || type == parameter_type.ptr();
}

// Any other key may mean that memory does not hold the values, as with a conjugate view.
bool has_only_harmless_keys(PyObject* tensor) {
  const uint64_t keys = key_set_offset ? peek<uint64_t>(impl_of(tensor), *key_set_offset)
                                       : ask_for_keys(py::handle(tensor)).cast<uint64_t>();
  return (keys & ~harmless_keys) == 0;
}

// torch promises neither where the TensorImpl is nor where its keys are, so both are found by
// looking at two tensors whose keys differ.
std::optional<size_t> find_key_set(const py::object& plain, const py::object& address_of) {
  const py::object conjugate = plain.attr("conj")();
  const auto both = [&](auto holds) { return holds(plain) && holds(conjugate); };
  const auto impl_is_found = [&](const py::object& tensor) {
    return reinterpret_cast<uintptr_t>(impl_of(tensor.ptr())) ==
           address_of(tensor).cast<uintptr_t>();
  };
  if (address_of.is_none() || !both(impl_is_found)) return std::nullopt;
  for (size_t offset = 0; offset < kImplBytes; offset += sizeof(uint64_t)) {
    const auto keys_are_here = [&](const py::object& tensor) {
      return peek<uint64_t>(impl_of(tensor.ptr()), offset) == ask_for_keys(tensor).cast<uint64_t>();
    };
    if (both(keys_are_here)) return offset;
  }
  return std::nullopt;
}

}  // namespace

ReaderShortcuts start_tensor_reader(py::object keys_of, uint64_t harmless, py::object address_of,
                                    bool may_forge_handles) {
  const py::module_ torch = py::module_::import("torch");
  const auto empty = [&](py::handle dtype) {
    return torch.attr("empty")(1, py::arg("dtype") = dtype, py::arg("device") = "cpu");
  };
  for (KnownDType& known : known_dtypes) {
    known.object = py::object(torch.attr(known.name)).release();
  }
  ask_for_keys = keys_of.release();
  key_set_offset = find_key_set(empty(torch.attr("complex64")), address_of);
  forges_handles = may_forge_handles && key_set_offset;
  if (!forges_handles && !tensor_from_pyobject) return {};

  for (const KnownDType& known : known_dtypes) {
    dtypes.at(Handle(empty(known.object).ptr()).get(aoti_torch_get_dtype)) = known;
  }
  harmless_keys = harmless;
  tensor_type = py::object(torch.attr("Tensor")).release();
  parameter_type = py::object(torch.attr("nn").attr("Parameter")).release();
  requires_grad = py::object(tensor_type.attr("requires_grad")).release();
  return {true, forges_handles, key_set_offset.has_value()};
}

bool read_tensor(PyObject* object, DLTensor& result) {
  // The keys come first, as asking for them may run Python code.
  if (!is_ordinary(object) || !has_only_harmless_keys(object)) return false;
  Handle tensor(object);
  const KnownDType* dtype = tensor.dtype();
  if (!dtype) return false;

  const int32_t device = tensor.get(aoti_torch_get_device_type);
  if (device != kCpu && device != kCuda) return false;
  result.device = device == kCpu ? DLDevice{kDLCPU, 0}
                                 : DLDevice{kDLCUDA, tensor.get(aoti_torch_get_device_index)};
  result.dtype = {dtype->code, dtype->bits, 1};
  result.shape = tensor.get(aoti_torch_get_sizes);
  result.strides = tensor.get(aoti_torch_get_strides);
  result.ndim = tensor.get(aoti_torch_get_dim);
  result.data = tensor.get(aoti_torch_get_data_ptr);
  result.byte_offset = 0;
  if (!result.shape || !result.strides) return false;
  const int64_t span = span_in_bytes(result);
  return span == 0 || tensor.storage_covers(result.data, span, *dtype);
}

void prefetch_tensor(PyObject* object) {
  if (!key_set_offset || !is_ordinary(object)) return;
  const auto* impl = static_cast<const char*>(impl_of(object));
  for (size_t offset = 0; offset < kImplBytes; offset += 64) __builtin_prefetch(impl + offset);
}

py::handle find_torch_dtype(DLDataType dtype) {
  for (const KnownDType& known : known_dtypes) {
    if (known.code == dtype.code && known.bits == dtype.bits) return known.object;
  }
  return {};
}

bool still_holds(PyObject* object, const void* data, int64_t span) {
  if (span == 0) return true;
  Handle tensor(object);
  const KnownDType* dtype = tensor.dtype();
  return dtype && tensor.get(aoti_torch_get_data_ptr) == data &&
         tensor.storage_covers(data, span, *dtype);
}

bool records_gradient(PyObject* tensor, DLDataType dtype) {
  if (dtype.code == kDLInt || dtype.code == kDLUInt || dtype.code == kDLBool) return false;
  if (!aoti_torch_grad_mode_is_enabled()) return false;
  const descrgetfunc get = Py_TYPE(requires_grad.ptr())->tp_descr_get;
  const auto answer = py::reinterpret_steal<py::object>(get(requires_grad.ptr(), tensor, nullptr));
  if (!answer) throw py::error_already_set();
  return answer.ptr() != Py_False;
}

}  // namespace pyutils
