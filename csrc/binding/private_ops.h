#pragma once

#include <pybind11/pybind11.h>
#include <torch/csrc/stable/library.h>

namespace complexnorm::binding {

// For the body of STABLE_TORCH_LIBRARY_IMPL.
void implement_private_ops(torch::stable::detail::StableLibrary& library);

// What the CPU's and the CUDA binary's Python modules both have.
void define_shared_attributes(pybind11::module_& module);

}  // namespace complexnorm::binding
