#pragma once

#include "common/cross_entropy.h"
#include "common/distillation.h"
#include "common/ema.h"
#include "common/pad.h"
#include "common/token_stats.h"

namespace pyutils {

// Everything that a backend provides. Each CPU instruction set has one table, and CUDA has one.
// `device` is the index of the CUDA device that holds the data; the CPU tables ignore it.
struct Kernels {
  void (*ema_update)(const EmaArgs&, int device);
  void (*cross_entropy_forward)(const CrossEntropyForward&, int device);
  void (*cross_entropy_backward)(const CrossEntropyBackward&, int device);
  void (*pad)(const PadArgs&, int device);
  void (*token_stats_forward)(const TokenStatsForward&, int device);
  void (*token_stats_backward)(const TokenStatsBackward&, int device);
  void (*distillation_forward)(const DistillationForward&, int device);
  void (*distillation_backward)(const DistillationBackward&, int device);
};

}  // namespace pyutils

// The CUDA library's entry points, looked up by name when it is loaded.
extern "C" {
// A digest of the headers in this folder, which lay out all that the two libraries exchange.
__attribute__((visibility("default"))) const char* pyutils_cuda_interface();
__attribute__((visibility("default"))) const pyutils::Kernels* pyutils_cuda_kernels();
// Null if the kernels can run on `device`, otherwise the reason. Starts CUDA on that device.
__attribute__((visibility("default"))) const char* pyutils_cuda_device_problem(int device);
}
