#include "ops/backend.h"

#include <dlfcn.h>

#include <atomic>
#include <stdexcept>

#include "ops/registration.h"

namespace pyutils {
namespace cpu {
namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
}  // namespace cpu

namespace {

struct Isa {
  std::string name;
  const Kernels* kernels;
};

std::vector<Isa> detect_isas() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  std::vector<Isa> isas{{"baseline", &cpu::baseline::kKernels}};
  // Every processor with AVX2 and FMA also has F16C, which clang cannot ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return isas;
  isas.push_back({"avx2", &cpu::avx2::kKernels});
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    isas.push_back({"avx512", &cpu::avx512::kKernels});
  }
  return isas;
#else
  return {{"baseline", &cpu::baseline::kKernels}};
#endif
}

const std::vector<Isa> kIsas = detect_isas();
std::atomic<const Isa*> active_isa{&kIsas.back()};

const Kernels* loaded_cuda_kernels = nullptr;
decltype(&pyutils_cuda_device_problem) find_device_problem = nullptr;

void register_ops(const char* dispatch_key) {
  // Never freed: the registrations must outlive anything that can still call an op.
  auto& library = *new Library(Library::Kind::IMPL, "pyutils", dispatch_key, __FILE__, __LINE__);
  register_ema(library);
  register_cross_entropy(library);
  register_token_stats(library);
  register_distillation(library);
  register_pad(library);
}

template <class Function>
Function find_symbol(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  if (!symbol) throw std::runtime_error(dlerror());
  return reinterpret_cast<Function>(symbol);
}

}  // namespace

std::vector<std::string> supported_cpu_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : kIsas) names.push_back(isa.name);
  return names;
}

std::string cpu_isa() {
  return active_isa.load()->name;
}

void set_cpu_isa(const std::string& name) {
  for (const Isa& isa : kIsas) {
    if (isa.name == name) {
      active_isa = &isa;
      return;
    }
  }
  throw std::invalid_argument("this processor cannot run the instruction set '" + name + "'");
}

void enable_cpu() {
  register_ops("CPU");
}

void enable_cuda(const std::string& library_path) {
  if (loaded_cuda_kernels) return;
  void* library = dlopen(library_path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) throw std::runtime_error(dlerror());
  const std::string interface =
      find_symbol<decltype(&pyutils_cuda_interface)>(library, "pyutils_cuda_interface")();
  if (interface != PYUTILS_INTERFACE) {
    throw std::runtime_error("it comes from another version of pyutils (its interface is " +
                             interface + ", and " PYUTILS_INTERFACE " is needed)");
  }
  find_device_problem =
      find_symbol<decltype(find_device_problem)>(library, "pyutils_cuda_device_problem");
  loaded_cuda_kernels =
      find_symbol<decltype(&pyutils_cuda_kernels)>(library, "pyutils_cuda_kernels")();
  register_ops("CUDA");
}

std::optional<std::string> cuda_device_problem(int device) {
  if (!loaded_cuda_kernels) return "the CUDA library is not loaded";
  if (const char* problem = find_device_problem(device)) return problem;
  return std::nullopt;
}

const Kernels& cpu_kernels() {
  return *active_isa.load()->kernels;
}

const Kernels& cuda_kernels() {
  if (!loaded_cuda_kernels) throw std::runtime_error("the CUDA library is not loaded");
  return *loaded_cuda_kernels;
}

}  // namespace pyutils
