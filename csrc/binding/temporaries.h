// Memory that a call borrows from torch's allocator. On CUDA it belongs to the current stream.
#pragma once

#include <memory>

#include "binding/tensor.h"
#include "core/scratch.h"

namespace complexnorm::binding {

struct Temporary {
  Tensor tensor;
  std::shared_ptr<void> owner;
};

// Uninitialised. The first keeps the order of the model's axes in memory.
Temporary temporary_like(const Tensor& model);
Temporary contiguous_temporary_like(const Tensor& model);

void copy(const Tensor& from, const Tensor& to);

ScratchGuard::Allocator scratch_allocator(const Device& device);

}  // namespace complexnorm::binding
