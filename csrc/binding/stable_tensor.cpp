#include "binding/stable_tensor.h"

#include <torch/csrc/stable/ops.h>

#include <stdexcept>
#include <utility>
#include <vector>

#include "binding/temporaries.h"

namespace complexnorm::binding {
namespace {

using torch::headeronly::DeviceType;
using torch::headeronly::IntHeaderOnlyArrayRef;
using torch::headeronly::ScalarType;

constexpr std::pair<ScalarType, ElementType> kTypes[] = {
    {ScalarType::Float, {ElementType::kReal, DType::kFloat32}},
    {ScalarType::Double, {ElementType::kReal, DType::kFloat64}},
    {ScalarType::Half, {ElementType::kReal, DType::kFloat16}},
    {ScalarType::BFloat16, {ElementType::kReal, DType::kBFloat16}},
    {ScalarType::ComplexFloat, {ElementType::kComplex, DType::kFloat32}},
    {ScalarType::ComplexDouble, {ElementType::kComplex, DType::kFloat64}},
    {ScalarType::ComplexHalf, {ElementType::kComplex, DType::kFloat16}},
    {ScalarType::Long, {ElementType::kInt64, {}}},
    {ScalarType::Bool, {ElementType::kBool, {}}},
};

ScalarType stable(ElementType type) {
  for (const auto& [stable, element] : kTypes) {
    if (element == type) return stable;
  }
  throw std::logic_error("complexnorm: no temporary has the dtype " + describe(type));
}

Device ours(const torch::stable::Device& device) {
  if (device.is_cpu()) return {Device::kCpu, 0};
  return {device.is_cuda() ? Device::kCuda : Device::kOther, device.index()};
}

torch::stable::Device stable(const Device& device) {
  if (device.type == Device::kCpu) return {DeviceType::CPU};
  return {DeviceType::CUDA, device.index};
}

Shape ours(IntHeaderOnlyArrayRef shape) { return {shape.data(), shape.size()}; }
IntHeaderOnlyArrayRef stable(Shape shape) { return {shape.begin(), shape.size()}; }

// Returns make(). The stable ABI drops torch's error, so a failure is reported in the words that
// batch-size finders look for.
template <class Make>
StableTensor allocate_on(const Device& device, Make make) {
  try {
    return make();
  } catch (const std::runtime_error& error) {
    const char* words = device.type == Device::kCuda
                            ? "CUDA out of memory."
                            : "DefaultCPUAllocator: can't allocate memory.";
    throw OutOfMemory(std::string("complexnorm could not allocate a tensor. The likely ") +
                      "cause: " + words + " torch said: " + error.what());
  }
}

// This takes a quarter of the time of torch::stable::empty, which looks its op up by name.
StableTensor allocate_strided(Shape sizes, Shape strides, ScalarType type, const Device& device) {
  return allocate_on(device, [&] {
    const bool is_cpu = device.type == Device::kCpu;
    AtenTensorHandle handle = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(
        sizes.size(), sizes.begin(), strides.begin(),
        torch::stable::detail::to<int32_t>(torch::stable::detail::from(type)),
        is_cpu ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda(), device.index,
        &handle));
    return StableTensor(handle);
  });
}

Temporary hold(StableTensor tensor) {
  const auto owner = std::make_shared<StableTensor>(std::move(tensor));
  return {description_of(*owner, Access::kWrite), owner};
}

}  // namespace

ElementType element_type(ScalarType type) {
  for (const auto& [stable, element] : kTypes) {
    if (stable == type) return element;
  }
  return {ElementType::kOther, {}};
}

Tensor description_of(const StableTensor& tensor, Access access) {
  Tensor result{nullptr, ours(tensor.sizes()), ours(tensor.strides()),
                element_type(tensor.scalar_type()), ours(tensor.device())};
  int64_t bytes = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &bytes));
  if (result.fits(tensor.storage_offset(), tensor.element_size(), bytes)) {
    // Asking for a mutable pointer would make torch copy a lazily cloned tensor.
    result.data = access == Access::kWrite ? tensor.mutable_data_ptr()
                                           : const_cast<void*>(tensor.const_data_ptr());
  }
  return result;
}

StableTensor borrow(const Tensor& tensor) {
  return torch::stable::from_blob(tensor.data, stable(tensor.sizes), stable(tensor.strides),
                                  stable(tensor.device), stable(tensor.type));
}

StableTensor allocate_like(const StableTensor& model) {
  const Tensor x = description_of(model, Access::kRead);
  if (x.is_contiguous()) return allocate_strided(x.sizes, x.strides, model.scalar_type(), x.device);
  return allocate_on(x.device, [&] { return torch::stable::empty_like(model); });
}

StableTensor allocate(Shape sizes, ScalarType type, const Device& device) {
  std::vector<int64_t> strides(sizes.size(), 1);
  for (size_t i = sizes.size(); i-- > 1;)
    strides[i - 1] = strides[i] * std::max<int64_t>(sizes[i], 1);
  return allocate_strided(sizes, {strides.data(), strides.size()}, type, device);
}

Temporary temporary_like(const Tensor& model) { return hold(allocate_like(borrow(model))); }

Temporary contiguous_temporary_like(const Tensor& model) {
  return hold(allocate(model.sizes, stable(model.type), model.device));
}

void copy(const Tensor& from, const Tensor& to) {
  StableTensor destination = borrow(to);
  torch::stable::copy_(destination, borrow(from));
}

ScratchGuard::Allocator scratch_allocator(const Device& device) {
  return [device](int64_t bytes) {
    const Temporary memory = hold(allocate({&bytes, 1}, ScalarType::Byte, device));
    return std::shared_ptr<void>(memory.owner, memory.tensor.data);
  };
}

}  // namespace complexnorm::binding
