// Stands in for the toolkit's header of this name, so that a host compiler can build the kernels
// and launchers as they are. Types and half-precision conversions are the toolkit's own.
#pragma once

#include <cuda_runtime_api.h>

#include <bit>
#include <cstdint>

#include "threads.h"

#undef __shared__
#undef __forceinline__
#undef __grid_constant__
#undef __launch_bounds__
// Blocks run one after another, so they can take turns with one copy.
#define __shared__ static
#define __forceinline__ inline
// One object for the whole grid, where a parameter would be a copy for each thread.
#define __grid_constant__ &
#define __launch_bounds__(...)

inline float __uint_as_float(uint32_t bits) {
  return std::bit_cast<float>(bits);
}

inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t bits) {
  return (static_cast<uint64_t>(high) << 32 | low) >> bits % 32;
}

template <class Word>
void __stwb(Word* to, Word word) {
  *to = word;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  const auto call = [&] { kernel(arguments...); };
  return emulation::run_grid(
      *config, [](const void* body) { (*static_cast<decltype(call)*>(body))(); }, &call);
}

namespace emulation {

// What the runtime's queries answer.
struct Machine {
  int driver_version;
  int devices;
  int compute_capability;
  cudaError_t load_status;
};
inline Machine machine;

}  // namespace emulation

inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (* /*kernel*/)()) {
  return emulation::machine.load_status;
}
