// Between our descriptions of tensors and the tensors of torch's stable ABI.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include "binding/tensor.h"

namespace complexnorm::binding {

using StableTensor = torch::stable::Tensor;

ElementType element_type(torch::headeronly::ScalarType type);

// Valid for as long as `tensor` is.
Tensor description_of(const StableTensor& tensor, Access access);

// Shares the memory, without owning it.
StableTensor borrow(const Tensor& tensor);

// Allocation, with a recognisable error when memory runs out.
StableTensor allocate_like(const StableTensor& model);
StableTensor allocate(Shape sizes, torch::headeronly::ScalarType type, const Device& device);

}  // namespace complexnorm::binding
