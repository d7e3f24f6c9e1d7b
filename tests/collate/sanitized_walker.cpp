// The batch walker and the CPU padding kernels as a module of their own, for test_sanitizer.py.
// One translation unit, as each would take seconds to parse pybind11.
#include <sanitizer/asan_interface.h>

#include "cpu/pad.cpp"
#include "cpu/pad_strided.cpp"
#include "cpu/runtime.cpp"
#include "python/array_reader.cpp"
#include "python/cast.cpp"
#include "python/column.cpp"
#include "python/dict_splitter.cpp"
#include "python/number_reader.cpp"
#include "python/packing.cpp"
#include "python/pad.cpp"
#include "python/tensor_reader.cpp"

namespace pyutils {

const Kernels& cpu_kernels() {
  static const Kernels kernels{.pad = cpu::PYUTILS_ISA::pad};
  return kernels;
}

const Kernels& cuda_kernels() {
  throw std::runtime_error("this module has no CUDA kernels");
}

}  // namespace pyutils

PYBIND11_MODULE(sanitized_walker, module) {
  module.def("start_tensor_reader", pyutils::start_tensor_reader);
  pyutils::bind_pad(module);
  module.def("is_guarded", [](uintptr_t address) {
    return __asan_address_is_poisoned(reinterpret_cast<void*>(address)) != 0;
  });
}
