#include "cpu/runtime.h"

#include <sys/mman.h>
#include <torch/csrc/stable/c/shim.h>
#include <torch/headeronly/util/shim_utils.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace pyutils::cpu {

// Eight suit a Xeon, but on an EPYC they are slower than one. On Zen 5 even four are.
const int kMemoryStreams = [] {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_is("intel")) return 8;
  constexpr unsigned kZen5Family = 0x1a;
  unsigned signature = 0, unused;
  __get_cpuid(1, &signature, &unused, &unused, &unused);
  const unsigned family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
  if (__builtin_cpu_is("amd") && family >= kZen5Family) return 1;
#endif
  return 4;
}();

void run_on_threads(int64_t count, int64_t grain, RangeCallback callback, void* context) {
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, grain, callback, context));
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = uintptr_t{2} << 20;
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (address + bytes) / kHugePage * kHugePage;
  if (begin < end) {
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // only a hint
  }
#endif
}

}  // namespace pyutils::cpu
