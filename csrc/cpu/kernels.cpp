#include "cpu/kernels.h"

namespace pyutils::cpu::PYUTILS_ISA {

extern const Kernels kKernels{ema_update, cross_entropy_forward, cross_entropy_backward,
                              pad,        token_stats_forward,   token_stats_backward};

}  // namespace pyutils::cpu::PYUTILS_ISA
