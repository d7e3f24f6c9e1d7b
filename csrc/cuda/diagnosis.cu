// Says why the kernels cannot run on a device, in more detail than a failed launch would.
#include "cuda/kernels.h"

namespace pyutils::cuda {
namespace {

constexpr int kOldestDriver = 12010;  // the first to take 32 KB of kernel arguments

// Built for the same architectures as the others, so it loads if and only if they do.
__global__ void probe_kernel() {}

std::string version_name(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

int driver_version() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

std::string compute_capability(int device) {
  int major = 0, minor = 0;
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  return std::to_string(major) + "." + std::to_string(minor);
}

}  // namespace

std::string driver_problem(int device) {
  const int driver = driver_version();
  if (driver == 0) return "no NVIDIA driver is installed";
  const int needed = CUDART_VERSION < 13000 ? kOldestDriver : CUDART_VERSION / 1000 * 1000;
  if (driver < needed) {
    return "the NVIDIA driver supports CUDA " + version_name(driver) +
           ", and the library needs a driver for CUDA " + version_name(needed) + " or newer";
  }
  int devices = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&devices); status != cudaSuccess) {
    cudaGetLastError();
    return std::string("CUDA cannot start: ") + cudaGetErrorString(status);
  }
  if (device >= 0 && device < devices) return {};
  return "there is no CUDA device " + std::to_string(device);
}

std::string architecture_problem(int device) {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe_kernel);
  if (status == cudaSuccess) return {};
  cudaGetLastError();

  const std::string capability = compute_capability(device);
  const std::string missing = "the library was built for " PYUTILS_CUDA_ARCHITECTURES
                              " and has no code for this GPU, which needs " +
                              capability + " in TORCH_CUDA_ARCH_LIST";
  switch (status) {
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
      return missing;
    case cudaErrorUnsupportedPtxVersion:
      return missing + "; a driver for CUDA " + version_name(driver_version()) +
             " cannot compile its PTX from CUDA " + version_name(CUDART_VERSION) + " instead";
    default:
      return std::string("CUDA cannot load the kernels: ") + cudaGetErrorString(status);
  }
}

}  // namespace pyutils::cuda
