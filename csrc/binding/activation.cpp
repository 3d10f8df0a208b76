#include "binding/activation.h"

#include <cstdlib>
#include <string>
#include <utility>

namespace complexnorm::binding {
namespace {

const Tensor& first_of(const char* name, const Parts& parts, Form form) {
  if (form.layout < Form::kComplexOrPair || form.layout > Form::kHalves) {
    reject("layout", "be 0 (complex or a pair), 1 (last) or 2 (halves)",
           std::to_string(form.layout));
  }
  const size_t most = form.layout == Form::kComplexOrPair ? 2 : 1;
  if (parts.empty() || parts.size() > most) {
    reject(name, "hold one tensor, or two with layout 0", std::to_string(parts.size()));
  }
  return parts[0];
}

void require_alike(const char* name, const Tensor& tensor, const Tensor& model) {
  if (!tensor.sizes().equals(model.sizes())) {
    reject(name, "have shape " + describe(model.sizes()), describe(tensor.sizes()));
  }
  if (tensor.scalar_type() != model.scalar_type()) {
    reject(name, "have dtype " + describe(model.scalar_type()), describe(tensor.scalar_type()));
  }
}

bool have_common_strides(const Tensor& a, const Tensor& b) {
  const Shape sizes = a.sizes(), a_strides = a.strides(), b_strides = b.strides();
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] > 1 && a_strides[i] != b_strides[i]) return false;
  }
  return true;
}

// In scalars, from the first element to just past the last.
int64_t extent(const Tensor& tensor) {
  const Shape sizes = tensor.sizes(), strides = tensor.strides();
  int64_t last = 0;
  for (size_t i = 0; i < sizes.size(); ++i) last += (sizes[i] - 1) * strides[i];
  return last + 1;
}

bool parts_may_overlap(const Activation& pair) {
  const int64_t distance = std::abs(pair.im - pair.re) / size_of(pair.dtype);
  if (distance >= extent(pair.parts[pair.re < pair.im ? 0 : 1])) return false;
  std::vector<Axis> axes = pair.samples;
  axes.insert(axes.end(), {pair.channels, {2, distance}});
  return !pair.has_common_strides || may_overlap(std::move(axes));
}

// Fills in the axes, and returns the distance in scalars from a real part to its imaginary part.
int64_t read_axes(Activation& x, bool is_complex) {
  const Shape sizes = x.parts[0].sizes(), strides = x.parts[0].strides();
  const bool pairs_last = x.form.layout == Form::kLast;
  const int64_t rank = int64_t(sizes.size()) - pairs_last;
  if (rank < 2) reject(x.name, "have a batch and a channel axis", "shape " + describe(sizes));
  if (pairs_last && sizes[rank] != 2) reject(x.name, "end in an axis of 2", describe(sizes));
  if (x.form.channel_dim < -rank || x.form.channel_dim >= rank) {
    reject("channel_dim", "be one of " + std::to_string(rank) + " axes",
           std::to_string(x.form.channel_dim));
  }
  const int64_t channel_dim = (x.form.channel_dim + rank) % rank;
  x.samples.reserve(rank - 1);
  for (int64_t i = 0; i < rank; ++i) {
    const Axis axis{sizes[i], strides[i] * (is_complex ? 2 : 1)};
    if (i == channel_dim) {
      x.channels = axis;
    } else if (axis.size != 1) {
      x.samples.push_back(axis);
    }
  }
  if (x.form.layout != Form::kHalves) return pairs_last ? strides[rank] : 1;
  if (x.channels.size % 2) reject(x.name, "have an even number of real channels", describe(sizes));
  x.channels.size /= 2;
  return x.channels.size * x.channels.stride;
}

}  // namespace

Activation::Activation(const char* name, Parts tensors, Form form, Access access,
                       const Activation* like)
    : name(name),
      parts(std::move(tensors)),
      form(form),
      access(access),
      device(like ? like->device : first_of(name, parts, form).device()) {
  const bool is_pair = parts.size() == 2;
  if (like && parts.size() != like->parts.size()) {
    reject(name, std::string("hold as many tensors as ") + like->name,
           std::to_string(parts.size()));
  }
  if (like) require_alike(name, parts[0], like->parts[0]);
  if (is_pair) require_alike(name, parts[1], parts[0]);

  const ScalarType type = parts[0].scalar_type();
  const bool must_be_complex = form.layout == Form::kComplexOrPair && !is_pair;
  if (!real_dtype(type) || is_complex(type) != must_be_complex) {
    reject(name, must_be_complex ? "be complex" : "be real floating-point", describe(type));
  }
  dtype = *real_dtype(type);

  const int64_t to_imaginary = read_axes(*this, must_be_complex);
  re = static_cast<char*>(memory_of(name, parts[0], device, access));
  im = is_pair ? static_cast<char*>(memory_of(name, parts[1], device, access))
               : re + (re ? to_imaginary * size_of(dtype) : 0);
  has_common_strides = !is_pair || have_common_strides(parts[0], parts[1]);
  if (is_pair && re && access == Access::kWrite && parts_may_overlap(*this)) {
    reject(name, "be two tensors that do not overlap", "parts that share memory");
  }
}

}  // namespace complexnorm::binding
