// Tells which of torch's tensors the kernels can use, and describes those to the binding.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <stdexcept>

#include "binding/entry_points.h"

namespace complexnorm::autograd {

using binding::Access;

// The tensors that together hold one argument. Copying a tensor that Python knows takes the GIL,
// so those are only referred to.
using Borrowed = binding::ShortList<const at::Tensor*, 3>;
using Owned = c10::SmallVector<at::Tensor, 3>;

// The kernels of the CPU, and then those of each card. The loader fills them in.
inline std::atomic<const binding::EntryPoints*>& kernels_at(int64_t card_or_minus_one) {
  static std::array<std::atomic<const binding::EntryPoints*>, 129> table{};
  return table.at(card_or_minus_one + 1);
}

inline const binding::EntryPoints* kernels_for(const at::Tensor& tensor) {
  return kernels_at(tensor.is_cpu() ? -1 : tensor.get_device());
}

// Dispatch modes, torch.func and tracers each add a dispatch key to the thread.
inline bool thread_is_watched() {
  return !(c10::impl::tls_local_dispatch_key_set().included_ - c10::default_included_set).empty();
}

// Sparse, lazily conjugated, fake and batched tensors, and those that stand for zeros, each have a
// further dispatch key.
inline bool is_ordinary(const at::Tensor& tensor) {
  const c10::DispatchKeySet keys = tensor.key_set() -
                                   c10::autograd_dispatch_keyset_with_ADInplaceOrView -
                                   c10::autocast_dispatch_keyset;
  return (keys == c10::DispatchKeySet(c10::DispatchKey::CPU) ||
          keys == c10::DispatchKeySet(c10::DispatchKey::CUDA)) &&
         !tensor._fw_grad(/*level=*/0).defined();
}

inline bool any_requires_grad(const Borrowed& tensors) {
  return std::any_of(tensors.begin(), tensors.end(), std::mem_fn(&at::Tensor::requires_grad));
}

inline bool any_is_inference(const Borrowed& tensors) {
  return std::any_of(tensors.begin(), tensors.end(), std::mem_fn(&at::Tensor::is_inference));
}

// Whether the kernels can run a backward, which autograd then neither records nor shows to a mode.
inline bool suits_backward_kernels(at::TensorList saved, at::TensorList grad_output) {
  return !at::GradMode::is_enabled() && !thread_is_watched() &&
         std::all_of(saved.begin(), saved.end(), is_ordinary) &&
         std::all_of(grad_output.begin(), grad_output.end(), is_ordinary) && kernels_for(saved[0]);
}

inline Borrowed borrow(at::TensorList tensors) {
  Borrowed result;
  for (const at::Tensor& tensor : tensors) result.push_back(&tensor);
  return result;
}

inline binding::ElementType element_type(at::ScalarType type) {
  using Type = binding::ElementType;
  switch (type) {
    case at::kFloat: return {Type::kReal, DType::kFloat32};
    case at::kDouble: return {Type::kReal, DType::kFloat64};
    case at::kHalf: return {Type::kReal, DType::kFloat16};
    case at::kBFloat16: return {Type::kReal, DType::kBFloat16};
    case at::kComplexFloat: return {Type::kComplex, DType::kFloat32};
    case at::kComplexDouble: return {Type::kComplex, DType::kFloat64};
    case at::kComplexHalf: return {Type::kComplex, DType::kFloat16};
    case at::kBool: return {Type::kBool, {}};
    case at::kLong: return {Type::kInt64, {}};
    default: return {Type::kOther, {}};
  }
}

inline binding::Tensor description_of(const at::Tensor& tensor, Access access) {
  using binding::Device;
  const size_t ndim = tensor.dim();
  binding::Tensor result{
      nullptr,
      {tensor.sizes().data(), ndim},
      {tensor.strides().data(), ndim},
      element_type(tensor.scalar_type()),
      tensor.is_cpu() ? Device{Device::kCpu, 0} : Device{Device::kCuda, int(tensor.get_device())}};
  if (result.fits(tensor.storage_offset(), tensor.element_size(), tensor.storage().nbytes())) {
    // Asking for a mutable pointer would make torch copy a lazily cloned tensor.
    result.data = access == Access::kWrite ? tensor.mutable_data_ptr()
                                           : const_cast<void*>(tensor.const_data_ptr());
  }
  return result;
}

inline binding::Tensors described(const Borrowed& tensors, Access access = Access::kRead) {
  binding::Tensors result;
  for (const at::Tensor* tensor : tensors) result.push_back(description_of(*tensor, access));
  return result;
}

// Passing torch's dispatcher by saves most of the time of a small allocation.
inline at::Tensor allocate(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype,
                           at::Device device) {
  if (device.is_cpu()) return at::detail::empty_strided_cpu(sizes, strides, dtype);
  return at::empty_strided(sizes, strides, at::device(device).dtype(dtype));
}

inline Owned allocate_each_like(const Borrowed& models) {
  Owned fresh;
  for (const at::Tensor* x : models) {
    fresh.push_back(x->is_non_overlapping_and_dense()
                        ? allocate(x->sizes(), x->strides(), x->scalar_type(), x->device())
                        : at::empty_like(*x));
  }
  return fresh;
}

// Runs `work`, and returns false if the binding has refused an argument, which it does before it
// writes anything. Python then takes the call over, and words the error.
template <class Work>
bool is_accepted(Work work) {
  try {
    work();
    return true;
  } catch (const std::invalid_argument&) {
    return false;
  } catch (const binding::OutOfMemory& error) {
    C10_THROW_ERROR(OutOfMemoryError, error.what());
  }
}

}  // namespace complexnorm::autograd
