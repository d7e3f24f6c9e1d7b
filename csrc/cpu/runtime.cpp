#include "cpu/runtime.h"

#include <sys/mman.h>
#include <torch/csrc/stable/c/shim.h>
#include <torch/headeronly/util/shim_utils.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>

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

namespace {

// OpenMP waits for every thread of its team. Where other processes compete for the cores, as a
// loader's workers do, one of them is often descheduled, and a fork for microseconds of work takes
// milliseconds. So each size of job has a balance of the time that forking has saved it. While that
// is negative the job stays on the calling thread, and each run repays a little.
using Nanoseconds = int64_t;
constexpr Nanoseconds kMostCredit = 10'000'000;
// From one fork, or a process that was paused would pay for long.
constexpr Nanoseconds kMostLoss = 5'000'000;
constexpr int kSerialTimePerLoss = 32;
// By the logarithm of the job's size. A lost update is harmless.
std::atomic<Nanoseconds> balances[64];

thread_local bool is_in_job = false;

template <class Body>
Nanoseconds time_of(Body body) {
  const auto start = std::chrono::steady_clock::now();
  body();
  return std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
}

struct Job {
  RangeCallback callback;
  void* context;
  std::atomic<Nanoseconds> work = 0;  // on all threads together

  static void run(int64_t begin, int64_t end, void* self) {
    Job& job = *static_cast<Job*>(self);
    is_in_job = true;
    job.work += time_of([&] { job.callback(begin, end, job.context); });
    is_in_job = false;
  }
};

}  // namespace

void run_on_threads(int64_t count, int64_t grain, RangeCallback callback, void* context) {
  if (is_in_job) return callback(0, count, context);
  auto& balance = balances[std::bit_width<uint64_t>(count / std::max<int64_t>(grain, 1))];
  Job job{callback, context};
  if (balance < 0) {
    Job::run(0, count, &job);
    balance += job.work / kSerialTimePerLoss + 1;
    return;
  }
  const Nanoseconds elapsed =
      time_of([&] { TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, grain, Job::run, &job)); });
  balance = std::min(balance + std::max(job.work - elapsed, -kMostLoss), kMostCredit);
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
