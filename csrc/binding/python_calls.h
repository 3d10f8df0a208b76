#pragma once

#include <pybind11/pybind11.h>

namespace complexnorm::binding {

// Adds the functions that python/complexnorm/_kernels/launch.py calls.
void define_calls(pybind11::module_& module);

}  // namespace complexnorm::binding
