// What each binary supplies for its device, and what it gets from the shared ops in return.
#pragma once

#include <torch/csrc/stable/library.h>

#include "binding/tensor.h"
#include "core/jobs.h"
#include "core/scratch.h"

namespace complexnorm::binding {

void launch(const MomentsJob& job, const Device& device);
void launch(const ForwardJob& job, const Device& device);
void launch(const BackwardJob& job, const Device& device);
void launch(const InvertibilityJob& job, const Device& device);

// For the body of STABLE_TORCH_LIBRARY_IMPL.
void register_kernels(torch::stable::detail::StableLibrary& library);

// Scratch from torch's allocator. On CUDA it belongs to the device's current stream.
ScratchGuard::Allocator torch_allocator(const Device& device);

}  // namespace complexnorm::binding
