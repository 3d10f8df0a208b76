// Small conveniences over torch's stable tensor API.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/dtype.h"

namespace complexnorm::binding {

using torch::headeronly::ScalarType;
using torch::stable::Device;
using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;
using Shape = torch::headeronly::IntHeaderOnlyArrayRef;

enum class Access { kRead, kWrite };

[[noreturn]] void reject(const char* argument, const std::string& expected,
                         const std::string& found);

std::string describe(Shape shape);
std::string describe(ScalarType type);

// The dtype of a floating-point type, or of each part of a complex one.
std::optional<DType> real_dtype(ScalarType type);
bool is_complex(ScalarType type);

// The tensor's memory, having checked that it is on `device` and, for writing, free of overlap.
void* memory_of(const char* name, const Tensor& tensor, const Device& device, Access access);

// Allocation, with a recognisable error when memory runs out.
Tensor allocate_like(const Tensor& model);
Tensor allocate(Shape shape, ScalarType type, const Device& device);

// An axis of a strided array.
struct Axis {
  int64_t size, stride;
};

// Whether two indices could name one element. Exotic interleavings count as overlapping.
bool may_overlap(std::vector<Axis> axes);

}  // namespace complexnorm::binding
