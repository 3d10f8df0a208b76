// Parameters, their gradients and running statistics, read and written as float64.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "core/mat2.h"

namespace complexnorm {

// A scalar, a vector or a matrix per channel, in any floating dtype and with any strides. The dtype
// is a run-time value: this is touched once per channel, and need not multiply the kernels.
struct ChannelArray {
  void* data = nullptr;  // null when absent
  int64_t channel_stride = 0, row_stride = 0, column_stride = 0;
  DType dtype = DType::kFloat32;
  bool is_diagonal = false;  // a matrix stored as the vector of its diagonal

  CN_INLINE explicit operator bool() const { return data != nullptr; }

  CN_INLINE double get(int64_t channel, int row = 0, int column = 0) const {
    const int64_t i = index(channel, row, column);
    switch (dtype) {
      case DType::kFloat16: return to_float(static_cast<const Float16*>(data)[i]);
      case DType::kBFloat16: return to_float(static_cast<const BFloat16*>(data)[i]);
      case DType::kFloat32: return static_cast<const float*>(data)[i];
      default: return static_cast<const double*>(data)[i];
    }
  }

  CN_INLINE Vec2<double> vector(int64_t c) const { return {get(c, 0), get(c, 1)}; }

  CN_INLINE Mat2<double> matrix(int64_t c) const {
    if (is_diagonal) return diagonal(get(c, 0), get(c, 1));
    return {get(c, 0, 0), get(c, 0, 1), get(c, 1, 0), get(c, 1, 1)};
  }

  CN_INLINE void set(int64_t channel, double value, int row = 0, int column = 0) const {
    const int64_t i = index(channel, row, column);
    switch (dtype) {
      case DType::kFloat16: static_cast<Float16*>(data)[i] = to_float16(float(value)); break;
      case DType::kBFloat16: static_cast<BFloat16*>(data)[i] = to_bfloat16(float(value)); break;
      case DType::kFloat32: static_cast<float*>(data)[i] = float(value); break;
      default: static_cast<double*>(data)[i] = value;
    }
  }

  CN_INLINE void set(int64_t c, const Vec2<double>& v) const {
    set(c, v.re, 0);
    set(c, v.im, 1);
  }

  CN_INLINE void set(int64_t c, const Mat2<double>& m) const {
    if (is_diagonal) return set(c, Vec2<double>{m.xx, m.yy});
    set(c, m.xx, 0, 0);
    set(c, m.xy, 0, 1);
    set(c, m.yx, 1, 0);
    set(c, m.yy, 1, 1);
  }

  // Whether `value` stays finite when stored.
  CN_INLINE bool holds(double value) const {
    return -largest_finite(dtype) <= value && value <= largest_finite(dtype);
  }

 private:
  CN_INLINE int64_t index(int64_t channel, int row, int column) const {
    return channel * channel_stride + row * row_stride + column * column_stride;
  }
};

}  // namespace complexnorm
