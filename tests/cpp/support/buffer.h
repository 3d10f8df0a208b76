// An activation in heap blocks that end with its last scalar, so AddressSanitizer sees any overrun.
#pragma once

#include <vector>

#include "core/view.h"
#include "support/problem.h"

namespace complexnorm::test {

// Starts as NaN throughout, so a scalar that is not written, or a gap that is read, shows.
class Buffer {
 public:
  Buffer(Shape shape, Format format);

  const Geometry& geometry() const { return geometry_; }
  View view();

  // Both in the order of Problem::input.
  void write(const double* values);
  Values read();

  // Whether everything between the samples is as it was at the start.
  bool has_clean_gaps() const;

 private:
  template <class Visit>
  void for_each_scalar(Visit visit);

  Geometry geometry_;
  int64_t channel_stride_, outer_stride_;
  std::vector<unsigned char> re_, im_;  // re_ holds both parts if they are interleaved
};

}  // namespace complexnorm::test
