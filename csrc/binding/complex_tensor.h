// Reads any of the four input forms as one strided array of complex samples.
#pragma once

#include <cstdint>

#include "binding/tensor.h"

namespace complexnorm::binding {

// Which samples share statistics. python/complexnorm/_core/call.py has the same numbers.
enum class Pooling {
  kBatch,  // a channel's
  kGroup,  // those of some channels at one index of axis 0
  kRows,   // all channels, which are the last axis, at one position
};

// Where the parts and the channels lie. `code` is the ops' `layout` argument, which is an int
// because the stable ABI leaks every string.
struct Layout {
  static constexpr int64_t kComplexOrPair = 0, kLast = 1, kHalves = 2;

  int64_t code, channel_dim;
  Pooling pooling = Pooling::kBatch;
};

// Strides count scalars.
struct ComplexTensor {
  // Checks `tensors`: one, or the pair (re, im). If `like` is given, they must match it in number,
  // shape, dtype and device.
  ComplexTensor(const char* name, const Tensors& tensors, Layout layout, Access access,
                const ComplexTensor* like = nullptr);

  const char* name;
  Tensors tensors;
  Layout layout;
  Access access;
  Device device;
  DType dtype;
  char *re, *im;
  Axis channels;
  Axis batch{1, 0};         // only group pooling keeps axis 0 apart
  Axes samples;             // the other axes of the complex shape, except those of size 1
  bool has_common_strides;  // false for a pair whose parts are laid out differently
};

}  // namespace complexnorm::binding
