// The launchers. Each queues its work on `stream`, which belongs to the current device, and
// neither waits nor allocates. Nothing behind this header knows of torch.
#pragma once

#include <cuda_runtime.h>

#include <string>

#include "common/kernels.h"

namespace pyutils::cuda {

void ema_update(const EmaArgs& args, cudaStream_t stream);
void cross_entropy_forward(const CrossEntropyForward& args, cudaStream_t stream);
void cross_entropy_backward(const CrossEntropyBackward& args, cudaStream_t stream);
void pad(const PadArgs& args, cudaStream_t stream);
void token_stats_forward(const TokenStatsForward& args, cudaStream_t stream);
void token_stats_backward(const TokenStatsBackward& args, cudaStream_t stream);
void distillation_forward(const DistillationForward& args, cudaStream_t stream);
void distillation_backward(const DistillationBackward& args, cudaStream_t stream);

// Each is empty if there is no problem. The second needs `device` to be current.
std::string driver_problem(int device);
std::string architecture_problem(int device);

}  // namespace pyutils::cuda
