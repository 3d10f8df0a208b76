#include "binding/tensor.h"

namespace complexnorm::binding {
namespace {

std::string describe(const Device& device) {
  if (device.type == Device::kCpu) return "cpu";
  return device.type == Device::kCuda ? "cuda:" + std::to_string(device.index) : "another device";
}

bool may_overlap_itself(const Tensor& tensor) {
  if (tensor.is_contiguous()) return false;
  Axes axes;
  for (size_t i = 0; i < tensor.sizes.size(); ++i) {
    if (tensor.sizes[i] != 1) axes.push_back({tensor.sizes[i], tensor.strides[i]});
  }
  return may_overlap(axes);
}

}  // namespace

int64_t Tensor::numel() const {
  int64_t count = 1;
  for (const int64_t size : sizes) count *= size;
  return count;
}

bool Tensor::is_contiguous() const {
  int64_t expected = 1;
  for (size_t axis = sizes.size(); axis-- > 0; expected *= sizes[axis]) {
    if (sizes[axis] > 1 && strides[axis] != expected) return numel() == 0;
  }
  return true;
}

void* Tensor::memory(const char* name, const Device& expected, Access access) const {
  if (!(device == expected)) reject(name, "be on " + describe(expected), describe(device));
  if (numel() == 0) return nullptr;
  if (access == Access::kWrite && may_overlap_itself(*this)) {
    reject(name, "be free of overlapping memory", "strides " + describe(strides));
  }
  if (!data) reject(name, "have memory", "a tensor whose storage is gone");
  return data;
}

std::string describe(Shape shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "(" + text + ")";
}

std::string describe(ElementType type) {
  switch (type.kind) {
    case ElementType::kReal:
      if (type.dtype == DType::kBFloat16) return "bfloat16";
      return "float" + std::to_string(8 * size_of(type.dtype));
    case ElementType::kComplex: return "complex" + std::to_string(16 * size_of(type.dtype));
    case ElementType::kInt64: return "int64";
    case ElementType::kBool: return "bool";
    default: return "another dtype";
  }
}

bool may_overlap(Axes axes) {
  std::sort(axes.begin(), axes.end(), [](Axis a, Axis b) { return a.stride < b.stride; });
  int64_t reach = 0;
  for (const Axis axis : axes) {
    if (axis.size > 1 && axis.stride <= reach) return true;
    reach += (axis.size - 1) * axis.stride;
  }
  return false;
}

}  // namespace complexnorm::binding
