// What the CPU kernels need from their host. Compiled once, not once per instruction set.
#pragma once

#include <cstdint>

namespace pyutils::cpu {

using RangeCallback = void (*)(int64_t begin, int64_t end, void* context);
void run_on_threads(int64_t count, int64_t grain, RangeCallback callback, void* context);

// Calls body(begin, end) on torch's threads, over ranges that cover [0, count). Up to `grain`
// items stay on the calling thread. So do nested calls, and jobs that have lately been slower on
// several threads, so results must not depend on the ranges. `body` must not throw.
template <class Body>
void parallel_for(int64_t count, int64_t grain, Body body) {
  if (count <= grain) {
    body(int64_t{0}, count);
    return;
  }
  const auto callback = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<Body*>(context))(begin, end);
  };
  run_on_threads(count, grain, callback, &body);
}

// How many places in an array a thread should read at once. With one, it cannot keep enough reads
// in flight to fill the memory bus.
extern const int kMemoryStreams;

// For a large buffer that is about to be written for the first time: faulting it in 4 KiB at a
// time costs more than any of our arithmetic.
void prefer_huge_pages(void* data, int64_t bytes);

}  // namespace pyutils::cpu
