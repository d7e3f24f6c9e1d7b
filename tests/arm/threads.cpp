// Two threads, in place of torch's pool.
#include <torch/csrc/stable/c/shim.h>

#include <thread>

AOTITorchError torch_parallel_for(int64_t begin, int64_t end, int64_t, ParallelFunc body,
                                  void* context) {
  const int64_t middle = begin + (end - begin) / 2;
  const std::jthread other(body, begin, middle, context);
  body(middle, end, context);
  return AOTI_TORCH_SUCCESS;
}
