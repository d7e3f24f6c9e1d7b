#pragma once

#include <pybind11/pybind11.h>

namespace pyutils {

void bind_ema(pybind11::module_& module);
void bind_cross_entropy(pybind11::module_& module);
void bind_pad(pybind11::module_& module);

}  // namespace pyutils
