// Reads a tensor's address and layout straight from its Python object, through torch's stable C
// functions. That takes a fraction of the dispatcher's time per tensor. DLPack lends its types.
#pragma once

#include <ATen/dlpack.h>
#include <pybind11/pybind11.h>

#include <tuple>

namespace pyutils {

// Whether tensors can be read at all, whether handles are forged, and whether keys are read in
// place.
using ReaderShortcuts = std::tuple<bool, bool, bool>;

// Call once. Until this has succeeded, read_tensor refuses everything. The two functions give a
// tensor's dispatch keys and the address of its TensorImpl; the second may be None.
ReaderShortcuts start_tensor_reader(pybind11::object keys_of, uint64_t harmless_keys,
                                    pybind11::object address_of, bool may_forge_handles);

// False, with no Python error set, unless `object` is an ordinary strided Tensor or Parameter on
// the CPU or CUDA, whose memory holds its values. On success `byte_offset` is 0. The result
// borrows from the tensor, and its shape and strides last only until Python code runs again.
bool read_tensor(PyObject* object, DLTensor& result);

// Starts to fetch what read_tensor will need. In a long list, cache misses are most of its time.
void prefetch_tensor(PyObject* object);

// The torch.dtype, or null if there is none that read_tensor takes.
pybind11::handle find_torch_dtype(DLDataType dtype);

inline bool operator==(DLDataType a, DLDataType b) {
  return a.code == b.code && a.bits == b.bits;
}

// The rest are for a tensor that read_tensor has accepted.

// The bytes from the first element to the end of the last.
inline int64_t span_in_bytes(const DLTensor& tensor) {
  uint64_t last = 0;  // unsigned, as the other sizes of an empty tensor can be anything
  for (int d = 0; d < tensor.ndim; ++d) {
    if (tensor.shape[d] == 0) return 0;
    last += static_cast<uint64_t>(tensor.shape[d] - 1) * tensor.strides[d];
  }
  return (last + 1) * (tensor.dtype.bits / 8);
}

// Whether the tensor still starts at `data`, with `span` bytes of storage from there.
bool still_holds(PyObject* tensor, const void* data, int64_t span);

// Whether autograd would record an op on the tensor. May run Python code.
bool records_gradient(PyObject* tensor, DLDataType dtype);

}  // namespace pyutils
