#include "binding/per_channel.h"

namespace complexnorm::binding {
namespace {

const Tensor& only(const char* name, const Tensors& tensors) {
  if (tensors.size() != 1) reject(name, "be one tensor", std::to_string(tensors.size()));
  return tensors[0];
}

constexpr int64_t kNoEntry = -1;

// The array whose entries lie so many scalars after `first`, which is null if there are no
// channels.
ChannelArray array_at(char* first, Mat2<int64_t> offsets, int64_t channel_stride, DType dtype) {
  const auto entry = [&](int64_t offset) -> void* {
    return first && offset != kNoEntry ? first + offset * size_of(dtype) : nullptr;
  };
  return {{entry(offsets.xx), entry(offsets.xy), entry(offsets.yx), entry(offsets.yy)},
          channel_stride,
          dtype};
}

}  // namespace

ChannelArray PerChannel::scalars(const char* name, const Tensors& tensors, Access access) const {
  if (tensors.empty()) return {};
  const Tensor& tensor = only(name, tensors);
  const bool is_shared = access == Access::kRead && tensor.numel() == 1;
  Tensor flat = tensor;
  if (is_shared) flat.sizes = flat.strides = {};
  char* const first = is_shared ? checked_memory(name, flat, {}, access)
                                : checked_memory(name, tensor, {channels_}, access);
  return {{first, nullptr, nullptr, nullptr}, is_shared ? 0 : tensor.strides[0], tensor.type.dtype};
}

ChannelArray PerChannel::vectors(const char* name, const Tensors& tensors, Packing packing,
                                 Access access) const {
  if (tensors.empty()) return {};
  if (packing == Packing::kSeparate && tensors.size() == 2) return separate(name, tensors, access);
  const Tensor& tensor = only(name, tensors);
  const Shape strides = tensor.strides;
  const auto array = [&](char* first, int64_t channel_stride, int64_t to_imaginary) {
    return array_at(first, {0, kNoEntry, kNoEntry, to_imaginary}, channel_stride,
                    tensor.type.dtype);
  };
  switch (packing) {
    case Packing::kTransposed: {
      char* const first = checked_memory(name, tensor, {2, channels_}, access);
      return array(first, strides[1], strides[0]);
    }
    case Packing::kHalves: {
      char* const first = checked_memory(name, tensor, {2 * channels_}, access);
      return array(first, strides[0], channels_ * strides[0]);
    }
    case Packing::kComplex: {
      char* const first = checked_memory(name, tensor, {channels_}, access, ElementType::kComplex);
      return array(first, 2 * strides[0], 1);
    }
    default: {
      char* const first = checked_memory(name, tensor, {channels_, 2}, access);
      return array(first, strides[0], strides[1]);
    }
  }
}

ChannelArray PerChannel::matrices(const char* name, const Tensors& tensors, Packing packing,
                                  Access access) const {
  if (tensors.empty()) return {};
  if (packing == Packing::kSeparate && tensors.size() > 1) return separate(name, tensors, access);
  const Tensor& tensor = only(name, tensors);
  const Shape strides = tensor.strides;
  const auto full = [&](char* first, int64_t channel_stride, int64_t row, int64_t column) {
    return array_at(first, {0, column, row, row + column}, channel_stride, tensor.type.dtype);
  };
  switch (packing) {
    case Packing::kTransposed: {
      char* const first = checked_memory(name, tensor, {2, 2, channels_}, access);
      return full(first, strides[2], strides[0], strides[1]);
    }
    case Packing::kColumns: {
      char* const first = checked_memory(name, tensor, {channels_, 3}, access);
      const int64_t ii = strides[1], ri = 2 * strides[1];
      return array_at(first, {0, ri, ri, ii}, strides[0], tensor.type.dtype);
    }
    default: {
      char* const first = checked_memory(name, tensor, {channels_, 2, 2}, access);
      return full(first, strides[0], strides[1], strides[2]);
    }
  }
}

ChannelArray PerChannel::weights(const char* name, const Tensors& tensors, Packing packing,
                                 Access access) const {
  if (packing == Packing::kNative && !tensors.empty() && tensors[0].sizes.size() == 1) {
    const Tensor& gain = only(name, tensors);
    return array_at(checked_memory(name, gain, {channels_}, access), {0, kNoEntry, kNoEntry, 0},
                    gain.strides[0], gain.type.dtype);
  }
  const bool is_diagonal =
      packing == Packing::kNative && !tensors.empty() && tensors[0].sizes.size() == 2;
  return is_diagonal ? vectors(name, tensors, packing, access)
                     : matrices(name, tensors, packing, access);
}

char* PerChannel::checked_memory(const char* name, const Tensor& tensor, Sizes sizes, Access access,
                                 ElementType::Kind kind) const {
  if (!tensor.sizes.equals(sizes)) {
    reject(name, "have shape " + describe(Shape(sizes.begin(), sizes.size())),
           describe(tensor.sizes));
  }
  if (tensor.type.kind != kind) {
    reject(name, kind == ElementType::kReal ? "be real floating-point" : "be complex",
           describe(tensor.type));
  }
  return static_cast<char*>(tensor.memory(name, device_, access));
}

ChannelArray PerChannel::separate(const char* name, const Tensors& tensors, Access access) const {
  void* entries[3] = {};
  for (size_t i = 0; i < tensors.size(); ++i) {
    entries[i] = checked_memory(name, tensors[i], {channels_}, access);
    if (!(tensors[i].type == tensors[0].type) || tensors[i].strides[0] != tensors[0].strides[0]) {
      reject(name, "be tensors of one dtype and stride", "tensors that differ");
    }
  }
  void* const off_diagonal = tensors.size() == 3 ? entries[1] : nullptr;
  return {{entries[0], off_diagonal, off_diagonal, entries[tensors.size() - 1]},
          tensors[0].strides[0],
          tensors[0].type.dtype};
}

void* PerChannel::table(const char* name, const Tensors& tensors, Sizes sizes,
                        Access access) const {
  const Tensor& tensor = only(name, tensors);
  void* const memory = checked_memory(name, tensor, sizes, access);
  if (tensor.type.dtype != DType::kFloat64) reject(name, "be float64", describe(tensor.type));
  if (!tensor.is_contiguous()) reject(name, "be contiguous", "strides " + describe(tensor.strides));
  return memory;
}

}  // namespace complexnorm::binding
