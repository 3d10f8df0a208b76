#include "binding/complex_tensor.h"

#include <cstdlib>
#include <string>

namespace complexnorm::binding {
namespace {

const Tensor& first_of(const char* name, const Tensors& tensors, Layout layout) {
  if (layout.code < Layout::kComplexOrPair || layout.code > Layout::kHalves) {
    reject("layout", "be 0 (complex or a pair), 1 (last) or 2 (halves)",
           std::to_string(layout.code));
  }
  const size_t most = layout.code == Layout::kComplexOrPair ? 2 : 1;
  if (tensors.empty() || tensors.size() > most) {
    reject(name, "hold one tensor, or two with layout 0", std::to_string(tensors.size()));
  }
  return tensors[0];
}

void require_alike(const char* name, const Tensor& tensor, const Tensor& model) {
  if (!tensor.sizes.equals(model.sizes)) {
    reject(name, "have shape " + describe(model.sizes), describe(tensor.sizes));
  }
  if (!(tensor.type == model.type)) {
    reject(name, "have dtype " + describe(model.type), describe(tensor.type));
  }
}

bool have_common_strides(const Tensor& a, const Tensor& b) {
  const Shape sizes = a.sizes, a_strides = a.strides, b_strides = b.strides;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] > 1 && a_strides[i] != b_strides[i]) return false;
  }
  return true;
}

bool parts_may_overlap(const ComplexTensor& pair) {
  const int64_t distance = std::abs(pair.im - pair.re) / size_of(pair.dtype);
  if (distance >= pair.tensors[pair.re < pair.im ? 0 : 1].extent()) return false;
  Axes axes = pair.samples;
  for (const Axis axis : {pair.batch, pair.channels, Axis{2, distance}}) axes.push_back(axis);
  return !pair.has_common_strides || may_overlap(axes);
}

// Fills in the axes, and returns the distance in scalars from a real part to its imaginary part.
int64_t read_axes(ComplexTensor& x, bool is_complex) {
  const Shape sizes = x.tensors[0].sizes, strides = x.tensors[0].strides;
  const bool pairs_last = x.layout.code == Layout::kLast;
  const int64_t ndim = int64_t(sizes.size()) - pairs_last;
  if (ndim < 2) reject(x.name, "have a batch and a channel axis", "shape " + describe(sizes));
  if (pairs_last && sizes[ndim] != 2) reject(x.name, "end in an axis of 2", describe(sizes));
  if (x.layout.channel_dim < -ndim || x.layout.channel_dim >= ndim) {
    reject("channel_dim", "be one of " + std::to_string(ndim) + " axes",
           std::to_string(x.layout.channel_dim));
  }
  const int64_t channel_dim = (x.layout.channel_dim + ndim) % ndim;
  const bool has_batches = x.layout.pooling == Pooling::kGroup;
  if ((has_batches && channel_dim == 0) ||
      (x.layout.pooling == Pooling::kRows && channel_dim != ndim - 1)) {
    reject("channel_dim", has_batches ? "not be the batch's axis" : "be the last axis",
           std::to_string(channel_dim));
  }
  for (int64_t i = 0; i < ndim; ++i) {
    const Axis axis{sizes[i], strides[i] * (is_complex ? 2 : 1)};
    if (i == channel_dim) {
      x.channels = axis;
    } else if (i == 0 && has_batches) {
      x.batch = axis;
    } else if (axis.size != 1) {
      x.samples.push_back(axis);
    }
  }
  if (x.layout.code != Layout::kHalves) return pairs_last ? strides[ndim] : 1;
  if (x.channels.size % 2) reject(x.name, "have an even number of real channels", describe(sizes));
  x.channels.size /= 2;
  return x.channels.size * x.channels.stride;
}

}  // namespace

ComplexTensor::ComplexTensor(const char* name, const Tensors& tensors, Layout layout, Access access,
                             const ComplexTensor* like)
    : name(name),
      tensors(tensors),
      layout(layout),
      access(access),
      device(like ? like->device : first_of(name, tensors, layout).device) {
  const bool is_pair = tensors.size() == 2;
  if (like && tensors.size() != like->tensors.size()) {
    reject(name, std::string("hold as many tensors as ") + like->name,
           std::to_string(tensors.size()));
  }
  if (like) require_alike(name, tensors[0], like->tensors[0]);
  if (is_pair) require_alike(name, tensors[1], tensors[0]);

  const ElementType type = tensors[0].type;
  const bool must_be_complex = layout.code == Layout::kComplexOrPair && !is_pair;
  if (type.kind != (must_be_complex ? ElementType::kComplex : ElementType::kReal)) {
    reject(name, must_be_complex ? "be complex" : "be real floating-point", describe(type));
  }
  dtype = type.dtype;

  const int64_t to_imaginary = read_axes(*this, must_be_complex);
  re = static_cast<char*>(tensors[0].memory(name, device, access));
  im = is_pair ? static_cast<char*>(tensors[1].memory(name, device, access))
               : re + (re ? to_imaginary * size_of(dtype) : 0);
  has_common_strides = !is_pair || have_common_strides(tensors[0], tensors[1]);
  if (is_pair && re && access == Access::kWrite && parts_may_overlap(*this)) {
    reject(name, "be two tensors that do not overlap", "parts that share memory");
  }
}

}  // namespace complexnorm::binding
