// Maps activations onto the kernels' (outer, channel, inner) indexing.
#pragma once

#include <initializer_list>
#include <optional>
#include <vector>

#include "binding/activation.h"
#include "core/view.h"

namespace complexnorm::binding {

// Gives the activations of one call a common geometry. Dense tensors in a common axis order map as
// they are; any other goes through a temporary copy.
class Traversal {
 public:
  // Null entries are absent. The first that is present sets the order, so name an output first.
  explicit Traversal(std::initializer_list<const Activation*> activations);

  const Geometry& geometry() const { return geometry_; }
  const View& view(size_t index) const { return views_[index]; }

  // Moves results from temporary copies to their tensors. Call it after the kernel.
  void write_back() const;

 private:
  struct Staged {
    const Activation* original;
    Activation copy;
  };

  bool follow(const Activation& model);
  std::optional<View> map(const Activation& x) const;
  void stage(std::initializer_list<const Activation*> activations, const Activation& lead);

  Geometry geometry_{};
  std::vector<size_t> order_;  // of the sample axes, fastest first
  size_t inner_axes_ = 0;      // how many of those make up a plane
  std::vector<View> views_;
  std::vector<Staged> staged_;
};

}  // namespace complexnorm::binding
