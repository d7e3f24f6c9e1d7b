// Each thread of a block is a fiber, which runs until it must wait for others. That is quick and
// repeatable. ThreadSanitizer is told of no order between them but what CUDA promises, so it finds
// a race whether or not this schedule would lose it.
//
// This file is built without instrumentation, as its own state is shared by all the fibers.
#include "threads.h"

#include <sanitizer/common_interface_defs.h>
#include <sanitizer/tsan_interface.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>

// Only one sanitizer's runtime is linked at a time.
#pragma weak __sanitizer_finish_switch_fiber
#pragma weak __sanitizer_start_switch_fiber
#pragma weak __tsan_acquire
#pragma weak __tsan_create_fiber
#pragma weak __tsan_get_current_fiber
#pragma weak __tsan_release
#pragma weak __tsan_switch_to_fiber

uint3 threadIdx;
uint3 blockIdx;
dim3 gridDim;

namespace {

constexpr unsigned kWarpSize = 32;
constexpr unsigned kMaxThreads = 1024;
constexpr size_t kStackBytes = 256 * 1024;

struct Barrier {
  unsigned arrived;
  unsigned phase;
  char order[2];  // for ThreadSanitizer; a thread can be one phase ahead of the slowest
};

struct Fiber {
  ucontext_t start;
  void* resumption[5];  // for __builtin_setjmp
  bool started;
  const void* stack;
  size_t stack_bytes;
  void* tsan_fiber;
  const Barrier* awaited;
  unsigned awaited_phase;
  bool finished;
  uint32_t offered[2];  // to a shuffle, by phase likewise
};

Fiber scheduler, fibers[kMaxThreads];
Barrier block_barrier, warp_barriers[kMaxThreads / kWarpSize];
// Blocks are unordered too, except that those with barriers take turns with the shared memory.
char block_start, block_end;
bool orders_start, orders_end;
unsigned block_threads;
void (*kernel_body)(const void*);
const void* kernel_closure;

[[noreturn]] void fail(const char* message) {
  std::fprintf(stderr, "emulation: %s\n", message);
  std::abort();
}

void release(void* order) {
  if (__tsan_release) __tsan_release(order);
}

void acquire(void* order) {
  if (__tsan_acquire) __tsan_acquire(order);
}

// GCC does not allow this in the function that calls __builtin_setjmp.
__attribute__((noinline)) void resume(Fiber& fiber) {
  if (fiber.started) __builtin_longjmp(fiber.resumption, 1);
  setcontext(&fiber.start);
}

void switch_fiber(Fiber& from, Fiber& to) {
  void* fake_stack = nullptr;
  if (__tsan_switch_to_fiber) {
    __tsan_switch_to_fiber(to.tsan_fiber, __tsan_switch_to_fiber_no_sync);
  } else {
    __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
  }
  // Not swapcontext, which makes a system call, and on which AddressSanitizer forgets the bounds of
  // the stack's arrays.
  from.started = true;
  if (__builtin_setjmp(from.resumption) == 0) resume(to);
  if (!__tsan_switch_to_fiber) __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

// Returns the phase that has just ended.
unsigned wait(Barrier& barrier, unsigned parties) {
  const unsigned phase = barrier.phase;
  if (++barrier.arrived == parties) {
    barrier.arrived = 0;
    ++barrier.phase;
    return phase;
  }
  Fiber& self = fibers[threadIdx.x];
  self.awaited = &barrier;
  self.awaited_phase = phase;
  switch_fiber(self, scheduler);
  self.awaited = nullptr;
  return phase;
}

void fiber_main() {
  if (!__tsan_switch_to_fiber) {
    __sanitizer_finish_switch_fiber(nullptr, &scheduler.stack, &scheduler.stack_bytes);
  }
  for (Fiber& self = fibers[threadIdx.x];; switch_fiber(self, scheduler)) {
    if (orders_start) acquire(&block_start);
    kernel_body(kernel_closure);
    if (orders_end) release(&block_end);
    self.finished = true;
  }
}

void create(Fiber& fiber) {
  getcontext(&fiber.start);
  fiber.stack = fiber.start.uc_stack.ss_sp = std::malloc(kStackBytes);
  fiber.stack_bytes = fiber.start.uc_stack.ss_size = kStackBytes;
  makecontext(&fiber.start, fiber_main, 0);
  if (__tsan_create_fiber) fiber.tsan_fiber = __tsan_create_fiber(0);
}

void run_block() {
  for (unsigned t = 0; t < block_threads; ++t) {
    if (!fibers[t].stack) create(fibers[t]);
    fibers[t].finished = false;
  }
  release(&block_start);
  for (unsigned running = block_threads; running > 0;) {
    bool stuck = true;
    for (threadIdx.x = 0; threadIdx.x < block_threads; ++threadIdx.x) {
      Fiber& fiber = fibers[threadIdx.x];
      if (fiber.finished || (fiber.awaited && fiber.awaited->phase == fiber.awaited_phase))
        continue;
      switch_fiber(scheduler, fiber);
      stuck = false;
      running -= fiber.finished;
    }
    if (stuck) fail("some threads wait at a barrier or shuffle that the others never reach");
  }
  acquire(&block_end);
}

}  // namespace

void __syncthreads() {
  orders_end = true;
  char* order = &block_barrier.order[block_barrier.phase % 2];
  release(order);
  wait(block_barrier, block_threads);
  acquire(order);
}

// As on a GPU, this orders no memory accesses.
uint32_t __shfl_xor_sync(uint32_t mask, uint32_t value, int distance) {
  if (mask != 0xffffffff || static_cast<unsigned>(distance) >= kWarpSize) {
    fail("only shuffles within a whole warp are emulated");
  }
  Barrier& barrier = warp_barriers[threadIdx.x / kWarpSize];
  fibers[threadIdx.x].offered[barrier.phase % 2] = value;
  const unsigned phase = wait(barrier, kWarpSize);
  return fibers[threadIdx.x ^ distance].offered[phase % 2];
}

cudaError_t emulation::run_grid(const cudaLaunchConfig_t& config, void (*body)(const void*),
                                const void* closure) {
  if (config.stream != kStream) fail("a launch is not on the stream that was given");
  gridDim = config.gridDim;
  block_threads = config.blockDim.x;
  if (gridDim.z * config.blockDim.y * config.blockDim.z != 1) fail("this shape is not emulated");
  const auto within = [](unsigned size, unsigned limit) { return size >= 1 && size <= limit; };
  if (!within(gridDim.x, INT32_MAX) || !within(gridDim.y, 65535) ||
      !within(block_threads, kMaxThreads)) {
    return cudaErrorInvalidConfiguration;
  }
  std::fprintf(stderr, "launch %u %u %u\n", gridDim.x, gridDim.y, block_threads);

  kernel_body = body;
  kernel_closure = closure;
  if (__tsan_get_current_fiber) scheduler.tsan_fiber = __tsan_get_current_fiber();
  // The two builds take the blocks in opposite orders, so a block that relies on another fails one.
  const uint64_t blocks = static_cast<uint64_t>(gridDim.x) * gridDim.y;
  for (uint64_t i = 0; i < blocks; ++i) {
    const uint64_t block = __tsan_switch_to_fiber ? blocks - 1 - i : i;
    blockIdx.x = block % gridDim.x;
    blockIdx.y = block / gridDim.x;
    orders_start = i == 0 || orders_end;
    orders_end = i + 1 == blocks;
    run_block();
  }
  return cudaSuccess;
}
