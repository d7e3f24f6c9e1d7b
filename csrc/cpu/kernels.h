// The sources that include this are compiled once per instruction set. PYUTILS_ISA names a
// namespace for each build, so that the linker cannot mix their inline functions.
#pragma once

#include "common/kernels.h"

namespace pyutils::cpu::PYUTILS_ISA {

void ema_update(const EmaArgs& args, int device);
void cross_entropy_forward(const CrossEntropyForward& args, int device);
void cross_entropy_backward(const CrossEntropyBackward& args, int device);
void pad(const PadArgs& args, int device);
void token_stats_forward(const TokenStatsForward& args, int device);
void token_stats_backward(const TokenStatsBackward& args, int device);
void distillation_forward(const DistillationForward& args, int device);
void distillation_backward(const DistillationBackward& args, int device);

}  // namespace pyutils::cpu::PYUTILS_ISA
