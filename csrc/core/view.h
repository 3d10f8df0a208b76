// How kernels see complex tensors. Every input form maps onto a Geometry and one View per tensor.
#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace complexnorm {

// Planes shorter than this lie back to back in every view, so that a kernel may treat a row of
// channels * inner samples as columns. Longer planes may be any distance apart.
constexpr int64_t kShortPlane = 16;

// What all tensors of one call share. Samples are indexed (batch, outer, channel, inner), and the
// `inner` samples of a plane are adjacent. Channels-last data has inner == 1.
//
// A cell is one channel of one batch, and a set the adjacent cells that share statistics. Batch
// norm has a single batch, as its samples all lie along `outer`. In layer norm, `outer` counts the
// rows.
struct Geometry {
  int64_t outer, channels, inner;
  DType dtype;
  bool interleaved;  // im == re + 1 in every view
  bool dense_rows;   // outer_stride == channels * inner * step() in every view
  int64_t batches = 1, set_channels = 1;
  // In every view, rows of 2 or 4 real parts alternate with their imaginary ones. Never in float64.
  bool narrow_halves = false;

  // Scalars from one sample of a plane to the next.
  CN_INLINE int64_t step() const { return interleaved ? 2 : 1; }
  CN_INLINE int64_t samples_per_cell() const { return outer * inner; }
  CN_INLINE int64_t sets() const { return batches * channels / set_channels; }
  CN_INLINE int64_t bytes() const {
    return 2 * size_of(dtype) * batches * channels * samples_per_cell();
  }
};

// Strides count scalars. A view with a null `re` is absent; an empty tensor may look so too.
struct View {
  void* re = nullptr;
  void* im = nullptr;
  int64_t outer_stride = 0, channel_stride = 0, batch_stride = 0;

  CN_INLINE explicit operator bool() const { return re != nullptr; }
};

CN_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace complexnorm
