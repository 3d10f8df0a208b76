#include "binding/tensor.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>

namespace complexnorm::binding {
namespace {

std::string describe(const Device& device) {
  if (device.is_cpu()) return "cpu";
  return device.is_cuda() ? "cuda:" + std::to_string(device.index()) : "another device";
}

bool may_overlap_itself(const Tensor& tensor) {
  if (tensor.is_contiguous()) return false;
  const Shape sizes = tensor.sizes(), strides = tensor.strides();
  std::vector<Axis> axes;
  for (size_t i = 0; i < sizes.size(); ++i) axes.push_back({sizes[i], strides[i]});
  return may_overlap(std::move(axes));
}

// Returns make(). The stable ABI drops torch's error, so a failure is reported in the words that
// batch-size finders look for.
template <class Make>
Tensor allocate_on(const Device& device, Make make) {
  try {
    return make();
  } catch (const std::runtime_error& error) {
    const char* words =
        device.is_cuda() ? "CUDA out of memory." : "DefaultCPUAllocator: can't allocate memory.";
    throw std::runtime_error(std::string("complexnorm: ") + words + " Cause: " + error.what());
  }
}

}  // namespace

void reject(const char* argument, const std::string& expected, const std::string& found) {
  throw std::invalid_argument(std::string("complexnorm: expected ") + argument + " to " + expected +
                              ", but got " + found);
}

std::string describe(Shape shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "(" + text + ")";
}

std::string describe(ScalarType type) { return torch::headeronly::toString(type); }

std::optional<DType> real_dtype(ScalarType type) {
  switch (type) {
    case ScalarType::Half:
    case ScalarType::ComplexHalf: return DType::kFloat16;
    case ScalarType::BFloat16: return DType::kBFloat16;
    case ScalarType::Float:
    case ScalarType::ComplexFloat: return DType::kFloat32;
    case ScalarType::Double:
    case ScalarType::ComplexDouble: return DType::kFloat64;
    default: return std::nullopt;
  }
}

bool is_complex(ScalarType type) {
  return type == ScalarType::ComplexHalf || type == ScalarType::ComplexFloat ||
         type == ScalarType::ComplexDouble;
}

void* memory_of(const char* name, const Tensor& tensor, const Device& device, Access access) {
  if (!(tensor.device() == device)) {
    reject(name, "be on " + describe(device), describe(tensor.device()));
  }
  if (tensor.numel() == 0) return nullptr;
  if (access == Access::kWrite && may_overlap_itself(tensor)) {
    reject(name, "be free of overlapping memory", "strides " + describe(tensor.strides()));
  }
  // Asking for a mutable pointer would make torch copy a lazily cloned tensor.
  void* data = access == Access::kWrite ? tensor.mutable_data_ptr()
                                        : const_cast<void*>(tensor.const_data_ptr());
  if (!data) reject(name, "have memory", "a tensor whose storage is gone");
  return data;
}

Tensor allocate_like(const Tensor& model) {
  return allocate_on(model.device(), [&] { return torch::stable::empty_like(model); });
}

Tensor allocate(Shape shape, ScalarType type, const Device& device) {
  return allocate_on(
      device, [&] { return torch::stable::empty(shape, type, /*layout=*/std::nullopt, device); });
}

bool may_overlap(std::vector<Axis> axes) {
  std::sort(axes.begin(), axes.end(), [](Axis a, Axis b) { return a.stride < b.stride; });
  int64_t reach = 0;
  for (const Axis axis : axes) {
    if (axis.size > 1 && axis.stride <= reach) return true;
    reach += (axis.size - 1) * axis.stride;
  }
  return false;
}

}  // namespace complexnorm::binding
