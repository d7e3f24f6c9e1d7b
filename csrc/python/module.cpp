#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/runtime.h"
#include "ops/backend.h"
#include "python/bindings.h"
#include "python/tensor_reader.h"

PYBIND11_MODULE(_C, module) {
  using namespace pyutils;
  enable_cpu();
  module.def("start_tensor_reader", start_tensor_reader);
  module.def("supported_cpu_isas", supported_cpu_isas);
  module.def("cpu_isa", cpu_isa);
  module.def("set_cpu_isa", set_cpu_isa);
  module.def("enable_cuda", enable_cuda);
  module.def("cuda_device_problem", cuda_device_problem);
  module.def("prefer_huge_pages", [](uintptr_t address, int64_t bytes) {
    cpu::prefer_huge_pages(reinterpret_cast<void*>(address), bytes);
  });
  bind_ema(module);
  bind_cross_entropy(module);
  bind_pad(module);
}
