// Maps tensors onto the kernels' (batch, outer, channel, inner) indexing.
#pragma once

#include <initializer_list>
#include <optional>
#include <vector>

#include "binding/complex_tensor.h"
#include "binding/temporaries.h"
#include "core/view.h"

namespace complexnorm::binding {

// Gives the tensors of one call a common geometry. Dense tensors in a common axis order map as
// they are; any other goes through a temporary copy.
class Traversal {
 public:
  // Null entries are absent. The first that is present sets the geometry, so name an output first.
  explicit Traversal(std::initializer_list<const ComplexTensor*> tensors);

  const Geometry& geometry() const { return geometry_; }
  const View& view(size_t index) const { return views_[index]; }

  // Moves results from temporary copies to their tensors. Call it after the kernel.
  void write_back() const;

 private:
  struct Staged {
    const ComplexTensor* original;
    ComplexTensor copy;
  };

  bool follow(const ComplexTensor& model);
  std::optional<View> map(const ComplexTensor& x) const;
  ComplexTensor temporary(const ComplexTensor& model, Temporary (*make)(const Tensor&));
  void stage(std::initializer_list<const ComplexTensor*> tensors, const ComplexTensor& lead);

  Geometry geometry_{};
  ShortList<size_t, kMostAxes> fastest_first_;  // indices of the sample axes, by stride
  size_t inner_axes_ = 0;                       // how many of those make up a plane
  ShortList<View, 3> views_;
  std::vector<Staged> staged_;
  std::vector<Temporary> temporaries_;
};

}  // namespace complexnorm::binding
