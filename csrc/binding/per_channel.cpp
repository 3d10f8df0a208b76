#include "binding/per_channel.h"

namespace complexnorm::binding {
namespace {

void require_shape(const char* name, const Tensor& tensor, Shape shape) {
  if (!tensor.sizes().equals(shape)) {
    reject(name, "have shape " + describe(shape), describe(tensor.sizes()));
  }
}

}  // namespace

ChannelArray PerChannel::scalars(const char* name, const MaybeTensor& tensor, Access access) const {
  if (!tensor) return {};
  if (access == Access::kWrite || tensor->numel() != 1) {
    return array(name, *tensor, {channels_}, access);
  }
  ChannelArray shared = array(name, *tensor, tensor->sizes(), access);
  shared.channel_stride = 0;
  return shared;
}

ChannelArray PerChannel::vectors(const char* name, const MaybeTensor& tensor, Access access) const {
  return tensor ? array(name, *tensor, {channels_, 2}, access) : ChannelArray{};
}

ChannelArray PerChannel::matrices(const char* name, const MaybeTensor& tensor,
                                  Access access) const {
  return tensor ? array(name, *tensor, {channels_, 2, 2}, access) : ChannelArray{};
}

ChannelArray PerChannel::weights(const char* name, const MaybeTensor& tensor, Access access) const {
  if (!tensor || tensor->dim() != 2) return matrices(name, tensor, access);
  ChannelArray diagonals = vectors(name, tensor, access);
  diagonals.is_diagonal = true;
  return diagonals;
}

Parameters PerChannel::parameters(const MaybeTensor& weight, const MaybeTensor& bias,
                                  const MaybeTensor& slope,
                                  std::optional<double> negative_slope) const {
  if (slope && negative_slope) reject("slope", "be absent beside negative_slope", "both");
  return {weights("weight", weight, Access::kRead), vectors("bias", bias, Access::kRead),
          slope || negative_slope, scalars("slope", slope, Access::kRead),
          negative_slope.value_or(1)};
}

ChannelArray PerChannel::array(const char* name, const Tensor& tensor, Shape shape,
                               Access access) const {
  require_shape(name, tensor, shape);
  const ScalarType type = tensor.scalar_type();
  if (!real_dtype(type) || is_complex(type)) reject(name, "be real floating-point", describe(type));
  const Shape strides = tensor.strides();
  const auto stride = [&](size_t axis) { return axis < strides.size() ? strides[axis] : 0; };
  return {memory_of(name, tensor, device_, access), stride(0), stride(1), stride(2),
          *real_dtype(type)};
}

void* PerChannel::table(const char* name, const Tensor& tensor, Shape shape, Access access) const {
  require_shape(name, tensor, shape);
  if (tensor.scalar_type() != ScalarType::Double) {
    reject(name, "be float64", describe(tensor.scalar_type()));
  }
  if (!tensor.is_contiguous())
    reject(name, "be contiguous", "strides " + describe(tensor.strides()));
  return memory_of(name, tensor, device_, access);
}

}  // namespace complexnorm::binding
