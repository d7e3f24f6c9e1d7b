// Which kernels run on which device. Both paths to them, the dispatcher and pybind11, ask here.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/kernels.h"

namespace pyutils {

// The instruction sets that this processor can run, from the slowest to the fastest.
std::vector<std::string> supported_cpu_isas();
std::string cpu_isa();
void set_cpu_isa(const std::string& name);

// Registers the ops for the CPU.
void enable_cpu();
// Loads the CUDA library and registers the ops for CUDA. Throws the loader's message on failure.
void enable_cuda(const std::string& library_path);
std::optional<std::string> cuda_device_problem(int device);

const Kernels& cpu_kernels();
const Kernels& cuda_kernels();  // throws unless enable_cuda has succeeded

}  // namespace pyutils
