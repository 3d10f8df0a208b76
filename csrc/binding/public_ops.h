#pragma once

#include <torch/csrc/stable/library.h>

namespace complexnorm::binding {

// For the body of STABLE_TORCH_LIBRARY_IMPL.
void implement_public_ops(torch::stable::detail::StableLibrary& library);

}  // namespace complexnorm::binding
