#include "binding/traversal.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <numeric>
#include <utility>

namespace complexnorm::binding {
namespace {

bool is_interleaved(const Activation& x) { return x.im == x.re + size_of(x.dtype); }

// A writable activation of the same form, whose parts come from make(first part of x).
template <class Make>
Activation fresh(const Activation& x, Make make) {
  Parts parts;
  while (parts.size() < x.parts.size()) parts.push_back(make(x.parts[0]));
  return {x.name, std::move(parts), x.form, Access::kWrite};
}

Tensor contiguous(const Tensor& t) { return allocate(t.sizes(), t.scalar_type(), t.device()); }

void copy(const Activation& from, const Activation& to) {
  for (size_t i = 0; i < from.parts.size(); ++i) {
    Tensor destination = to.parts[i];
    torch::stable::copy_(destination, from.parts[i]);
  }
}

}  // namespace

Traversal::Traversal(std::initializer_list<const Activation*> activations) {
  const auto is_present = [](const Activation* x) { return x != nullptr; };
  const Activation& lead = **std::find_if(activations.begin(), activations.end(), is_present);
  if (!lead.re) {
    geometry_ = {0, lead.channels.size, 1, lead.dtype, false, false};
    views_.resize(activations.size());
    return;
  }
  follow(lead);
  views_.reserve(activations.size());
  for (const Activation* x : activations) {
    const std::optional<View> view = x ? map(*x) : View{};
    if (!view) {
      stage(activations, lead);
      break;
    }
    views_.push_back(*view);
  }
  const int64_t row = geometry_.channels * geometry_.inner * geometry_.step();
  geometry_.dense_rows = std::all_of(views_.begin(), views_.end(), [&](const View& view) {
    return !view || view.outer_stride == row;
  });
}

// Adopts the model's order of axes, and returns whether the model itself fits the geometry.
bool Traversal::follow(const Activation& model) {
  const std::vector<Axis>& axes = model.samples;
  order_.resize(axes.size());
  std::iota(order_.begin(), order_.end(), 0);
  // An expanded axis goes outermost, where any stride will do.
  const auto rank = [&](size_t i) { return std::pair(axes[i].stride == 0, axes[i].stride); };
  std::sort(order_.begin(), order_.end(), [&](size_t a, size_t b) { return rank(a) < rank(b); });
  geometry_ = {1, model.channels.size, 1, model.dtype, is_interleaved(model), false};
  inner_axes_ = 0;
  for (size_t i = 0; i < order_.size(); ++i) {
    const Axis axis = axes[order_[i]];
    const bool extends_plane =
        i == inner_axes_ && axis.stride == geometry_.inner * geometry_.step();
    (extends_plane ? geometry_.inner : geometry_.outer) *= axis.size;
    inner_axes_ += extends_plane;
  }
  return map(model).has_value();
}

std::optional<View> Traversal::map(const Activation& x) const {
  if (!x.has_common_strides || (geometry_.interleaved && !is_interleaved(x))) return std::nullopt;
  const int64_t plane = geometry_.inner * geometry_.step();
  View view{x.re, x.im, geometry_.channels * plane,
            x.channels.size > 1 ? x.channels.stride : plane};
  if (geometry_.inner < kShortPlane && view.channel_stride != plane) return std::nullopt;
  int64_t expected = geometry_.step();
  for (size_t i = 0; i < order_.size(); ++i) {
    const Axis axis = x.samples[order_[i]];
    if (i == inner_axes_) expected = view.outer_stride = axis.stride;
    if (axis.stride != expected) return std::nullopt;
    expected *= axis.size;
  }
  return view;
}

void Traversal::stage(std::initializer_list<const Activation*> activations,
                      const Activation& lead) {
  // Keeping the lead's order usually spares it a copy. A contiguous tensor always fits.
  Activation model = fresh(lead, allocate_like);
  if (!follow(model)) follow(model = fresh(lead, contiguous));
  views_.clear();
  for (const Activation* x : activations) {
    std::optional<View> view = x ? map(*x) : View{};
    if (!view) {
      staged_.push_back({x, staged_.empty() ? model : fresh(model, allocate_like)});
      if (x->access == Access::kRead) copy(*x, staged_.back().copy);
      view = map(staged_.back().copy);
    }
    views_.push_back(view.value());
  }
}

void Traversal::write_back() const {
  for (const Staged& staged : staged_) {
    if (staged.original->access == Access::kWrite) copy(staged.copy, *staged.original);
  }
}

}  // namespace complexnorm::binding
