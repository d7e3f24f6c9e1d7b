// Checks and allocation on stable-ABI tensors.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "ops/backend.h"

namespace pyutils {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

// Python sees a ValueError, or on newer versions of torch a RuntimeError.
template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (condition) return;
  std::ostringstream text;
  (text << ... << message);
  throw std::invalid_argument(text.str());
}

inline const Kernels& kernels_for(const Tensor& tensor) {
  return tensor.is_cuda() ? cuda_kernels() : cpu_kernels();
}

inline bool on_same_device(const Tensor& a, const Tensor& b) {
  return a.device() == b.device();
}

inline Tensor as_contiguous(const Tensor& tensor) {
  return tensor.is_contiguous() ? tensor : torch::stable::contiguous(tensor);
}

// A tensor keeps its shape when its storage is freed or shrunk, as sharding libraries do.
inline void require_storage(const Tensor& tensor, const char* name) {
  if (tensor.numel() == 0) return;
  const Sizes sizes = tensor.sizes();
  const Sizes strides = tensor.strides();
  int64_t last = tensor.storage_offset();
  for (size_t d = 0; d < sizes.size(); ++d) last += (sizes[d] - 1) * strides[d];
  int64_t bytes = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &bytes));
  require(last < bytes / static_cast<int64_t>(tensor.element_size()), "the storage of ", name,
          " has been freed or shrunk");
}

// Raises as torch does, since no allocator could be asked for so many bytes.
inline void require_countable(Sizes sizes, int64_t element_size) {
  if (std::find(sizes.begin(), sizes.end(), 0) != sizes.end()) return;
  int64_t bytes = element_size;
  for (const int64_t size : sizes) {
    if (!__builtin_mul_overflow(bytes, size, &bytes)) continue;
    std::ostringstream text;
    text << "Storage size calculation overflowed with sizes=[" << sizes[0];
    for (size_t d = 1; d < sizes.size(); ++d) text << ", " << sizes[d];
    throw std::runtime_error(text.str() + "]");
  }
}

// An uninitialised tensor on the device of `like`. With no strides given it is contiguous.
inline Tensor allocate(const Tensor& like, ScalarType dtype, Sizes sizes, Sizes strides = {}) {
  using torch::stable::detail::from;
  using torch::stable::detail::to;
  const int32_t type = to<int32_t>(from(dtype));
  require_countable(sizes, aoti_torch_dtype_element_size(type));
  std::vector<int64_t> contiguous(sizes.size(), 1);
  for (size_t d = sizes.size(); d > 1; --d) {
    contiguous[d - 2] = contiguous[d - 1] * std::max<int64_t>(sizes[d - 1], 1);
  }
  const bool is_cuda = like.is_cuda();
  AtenTensorHandle handle = nullptr;
  const auto status = aoti_torch_empty_strided(
      sizes.size(), sizes.data(), strides.empty() ? contiguous.data() : strides.data(), type,
      is_cuda ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu(),
      like.get_device_index(), &handle);
  // The C interface drops torch's exception, so restate it in the words that callers look for.
  if (status != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error(is_cuda
                                 ? "CUDA out of memory in a pyutils op"
                                 : "DefaultCPUAllocator: can't allocate memory in a pyutils op");
  }
  return Tensor(handle);
}

}  // namespace pyutils
