#include "cpu/kernels.h"

namespace pyutils::cpu::PYUTILS_ISA {

extern const Kernels kKernels{
    .ema_update = ema_update,
    .cross_entropy_forward = cross_entropy_forward,
    .cross_entropy_backward = cross_entropy_backward,
    .pad = pad,
    .token_stats_forward = token_stats_forward,
    .token_stats_backward = token_stats_backward,
    .distillation_forward = distillation_forward,
    .distillation_backward = distillation_backward,
};

}  // namespace pyutils::cpu::PYUTILS_ISA
