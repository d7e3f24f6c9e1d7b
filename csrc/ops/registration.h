// Python defines the schemas. The same glue serves CPU and CUDA, and is registered once for each.
#pragma once

#include <torch/csrc/stable/library.h>

namespace pyutils {

using Library = torch::stable::detail::StableLibrary;

void register_ema(Library& library);
void register_cross_entropy(Library& library);
void register_token_stats(Library& library);
void register_distillation(Library& library);
void register_pad(Library& library);

}  // namespace pyutils
