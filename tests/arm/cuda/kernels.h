// Hides csrc/cuda/kernels.h, so that the emulation's callers reach the CPU kernels.
#pragma once

#include "cpu/kernels.h"

namespace pyutils {
namespace cuda = cpu::PYUTILS_ISA;
}

// Where the CUDA launchers take a stream, the CPU kernels take a device's index.
inline constexpr int kStream = -1;
