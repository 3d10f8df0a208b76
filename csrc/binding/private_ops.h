#pragma once

#include <pybind11/pybind11.h>
#include <torch/csrc/stable/library.h>

namespace complexnorm::binding {

// For the body of STABLE_TORCH_LIBRARY_IMPL.
void implement_private_ops(torch::stable::detail::StableLibrary& library);

// The capsule of entry_points.h.
pybind11::capsule entry_points();

}  // namespace complexnorm::binding
