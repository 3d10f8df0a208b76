// Reads any of the four input forms as one strided array of complex samples.
#pragma once

#include <cstdint>
#include <vector>

#include "binding/tensor.h"

namespace complexnorm::binding {

using Parts = std::vector<Tensor>;  // one tensor, or the pair (re, im)

// The ops' `layout` and `channel_dim`. Layout is an int because the stable ABI leaks every string.
struct Form {
  static constexpr int64_t kComplexOrPair = 0, kLast = 1, kHalves = 2;

  int64_t layout, channel_dim;
};

// Strides count scalars.
struct Activation {
  // Checks `parts`. If `like` is given, they must match it in form, shape, dtype and device.
  Activation(const char* name, Parts parts, Form form, Access access,
             const Activation* like = nullptr);

  const char* name;
  Parts parts;
  Form form;
  Access access;
  Device device;
  DType dtype;
  char *re, *im;
  Axis channels;
  std::vector<Axis> samples;  // the other axes of the complex shape, except those of size 1
  bool has_common_strides;    // false for a pair whose parts are laid out differently
};

}  // namespace complexnorm::binding
