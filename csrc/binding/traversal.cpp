#include "binding/traversal.h"

#include <algorithm>
#include <utility>

namespace complexnorm::binding {
namespace {

bool is_interleaved(const ComplexTensor& x) { return x.im == x.re + size_of(x.dtype); }

void copy(const ComplexTensor& from, const ComplexTensor& to) {
  for (size_t i = 0; i < from.tensors.size(); ++i) copy(from.tensors[i], to.tensors[i]);
}

}  // namespace

Traversal::Traversal(std::initializer_list<const ComplexTensor*> tensors) {
  const auto is_present = [](const ComplexTensor* x) { return x != nullptr; };
  const ComplexTensor& lead = **std::find_if(tensors.begin(), tensors.end(), is_present);
  if (!lead.re) {
    geometry_ = {0, lead.channels.size, 1, lead.dtype, false, false};
    while (views_.size() < tensors.size()) views_.push_back({});
    return;
  }
  follow(lead);
  for (const ComplexTensor* x : tensors) {
    const std::optional<View> view = x ? map(*x) : View{};
    if (!view) {
      stage(tensors, lead);
      break;
    }
    views_.push_back(*view);
  }
  const int64_t row = geometry_.channels * geometry_.inner * geometry_.step();
  geometry_.dense_rows = std::all_of(views_.begin(), views_.end(), [&](const View& view) {
    return !view || view.outer_stride == row;
  });
  const auto holds_halves = [&](const View& view) {
    const int64_t gap = uintptr_t(view.im) - uintptr_t(view.re);
    return !view || (view.outer_stride == 2 * row && gap == row * size_of(geometry_.dtype));
  };
  geometry_.narrow_halves = (row == 2 || row == 4) && geometry_.dtype != DType::kFloat64 &&
                            std::all_of(views_.begin(), views_.end(), holds_halves);
}

// Takes the geometry from the model, and returns whether the model itself fits it. The sample axes
// that are adjacent in memory, starting from the fastest, make up `inner`, and the rest `outer`.
// For the complex shape (N, C, H, W):
//
//   contiguous      strides (CHW, HW, W, 1)   outer = N      inner = HW
//   channels last   strides (HWC, 1, WC, C)   outer = NHW    inner = 1
//
// Rows are numbered as in a contiguous tensor, since their saved statistics must still belong to
// them if backward gets other strides.
bool Traversal::follow(const ComplexTensor& model) {
  const Axes& axes = model.samples;
  fastest_first_.clear();
  for (size_t i = axes.size(); i-- > 0;) fastest_first_.push_back(i);
  const bool has_planes = model.layout.pooling != Pooling::kRows;
  // An expanded axis goes outermost, where any stride will do.
  const auto key = [&](size_t i) { return std::pair(axes[i].stride == 0, axes[i].stride); };
  if (has_planes) {
    std::sort(fastest_first_.begin(), fastest_first_.end(),
              [&](size_t a, size_t b) { return key(a) < key(b); });
  }
  geometry_ = {1,     model.channels.size, 1, model.dtype, is_interleaved(model),
               false, model.batch.size};
  inner_axes_ = 0;
  for (size_t i = 0; i < fastest_first_.size(); ++i) {
    const Axis axis = axes[fastest_first_[i]];
    const bool extends_plane =
        has_planes && i == inner_axes_ && axis.stride == geometry_.inner * geometry_.step();
    (extends_plane ? geometry_.inner : geometry_.outer) *= axis.size;
    inner_axes_ += extends_plane;
  }
  return map(model).has_value();
}

// The view of x in the present geometry, if its outer axes collapse into one stride.
std::optional<View> Traversal::map(const ComplexTensor& x) const {
  if (!x.has_common_strides || (geometry_.interleaved && !is_interleaved(x))) return std::nullopt;
  const int64_t plane = geometry_.inner * geometry_.step();
  View view{x.re, x.im, geometry_.channels * plane, x.channels.size > 1 ? x.channels.stride : plane,
            x.batch.stride};
  if (geometry_.inner < kShortPlane && view.channel_stride != plane) return std::nullopt;
  int64_t expected = geometry_.step();
  for (size_t i = 0; i < fastest_first_.size(); ++i) {
    const Axis axis = x.samples[fastest_first_[i]];
    if (i == inner_axes_) expected = view.outer_stride = axis.stride;
    if (axis.stride != expected) return std::nullopt;
    expected *= axis.size;
  }
  return view;
}

ComplexTensor Traversal::temporary(const ComplexTensor& model, Temporary (*make)(const Tensor&)) {
  Tensors tensors;
  while (tensors.size() < model.tensors.size()) {
    tensors.push_back(temporaries_.emplace_back(make(model.tensors[0])).tensor);
  }
  return {model.name, tensors, model.layout, Access::kWrite};
}

// Replaces each tensor that does not fit with a temporary that does.
void Traversal::stage(std::initializer_list<const ComplexTensor*> tensors,
                      const ComplexTensor& lead) {
  // With its axes in the same order, the lead usually needs no copy. A contiguous tensor always
  // fits.
  ComplexTensor model = temporary(lead, temporary_like);
  if (!follow(model)) follow(model = temporary(lead, contiguous_temporary_like));
  views_.clear();
  for (const ComplexTensor* x : tensors) {
    std::optional<View> view = x ? map(*x) : View{};
    if (!view) {
      staged_.push_back({x, staged_.empty() ? model : temporary(model, temporary_like)});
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
