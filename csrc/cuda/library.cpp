// The library's entry points, and its only contact with torch.
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <stdexcept>
#include <string>

#include "cuda/kernels.h"

namespace pyutils::cuda {
namespace {

// torch's guard rather than cudaSetDevice: torch defers some changes of device, and restores one
// without making a context on it.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) {
    if (aoti_torch_create_cuda_guard(device, &guard_) != AOTI_TORCH_SUCCESS) {
      throw std::runtime_error("torch cannot switch to CUDA device " + std::to_string(device));
    }
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard() { aoti_torch_delete_cuda_guard(guard_); }

 private:
  CUDAGuardHandle guard_ = nullptr;
};

template <auto Launcher, class Args>
void on_current_stream(const Args& args, int device) {
  const DeviceGuard guard(device);
  void* stream = nullptr;
  if (aoti_torch_get_current_cuda_stream(device, &stream) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("torch has no stream for CUDA device " + std::to_string(device));
  }
  Launcher(args, static_cast<cudaStream_t>(stream));
}

constexpr Kernels kKernels{
    .ema_update = on_current_stream<ema_update>,
    .cross_entropy_forward = on_current_stream<cross_entropy_forward>,
    .cross_entropy_backward = on_current_stream<cross_entropy_backward>,
    .pad = on_current_stream<pad>,
    .token_stats_forward = on_current_stream<token_stats_forward>,
    .token_stats_backward = on_current_stream<token_stats_backward>,
    .distillation_forward = on_current_stream<distillation_forward>,
    .distillation_backward = on_current_stream<distillation_backward>,
};

}  // namespace
}  // namespace pyutils::cuda

const char* pyutils_cuda_interface() {
  return PYUTILS_INTERFACE;
}

const pyutils::Kernels* pyutils_cuda_kernels() {
  return &pyutils::cuda::kKernels;
}

const char* pyutils_cuda_device_problem(int device) {
  using namespace pyutils::cuda;
  thread_local std::string problem;
  problem = driver_problem(device);
  if (problem.empty()) {
    const DeviceGuard guard(device);
    problem = architecture_problem(device);
  }
  return problem.empty() ? nullptr : problem.c_str();
}
