// Parameters, their gradients and running statistics, read and written as float64.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "core/mat2.h"

namespace complexnorm {

// A scalar, a vector or a matrix per channel. Each entry has an address of its own, so the state of
// other libraries' layers is used where it lies, even if it is spread over several tensors. The
// dtype is a run-time value: this is touched once per channel, and need not multiply the kernels.
struct ChannelArray {
  // Channel 0's entries. A scalar is xx, and a vector or a diagonal matrix is (xx, yy). The two
  // off-diagonal entries of a symmetric matrix may have the same address.
  Mat2<void*> entries{};
  int64_t channel_stride = 0;  // in elements
  DType dtype = DType::kFloat32;

  CN_INLINE explicit operator bool() const { return entries.xx != nullptr; }

  CN_INLINE double scalar(int64_t c) const {
    return with_stored_type(dtype, [&](auto stored) { return read(stored, entries.xx, c); });
  }

  CN_INLINE Vec2<double> vector(int64_t c) const {
    return with_stored_type(dtype, [&](auto stored) {
      return Vec2<double>{read(stored, entries.xx, c), read(stored, entries.yy, c)};
    });
  }

  CN_INLINE Mat2<double> matrix(int64_t c) const {
    return with_stored_type(dtype, [&](auto stored) {
      const double xx = read(stored, entries.xx, c), yy = read(stored, entries.yy, c);
      if (!entries.xy) return diagonal(xx, yy);
      return Mat2<double>{xx, read(stored, entries.xy, c), read(stored, entries.yx, c), yy};
    });
  }

  CN_INLINE void set(int64_t c, double value) const {
    with_stored_type(dtype, [&](auto stored) { write(stored, entries.xx, c, value); });
  }

  CN_INLINE void set(int64_t c, const Vec2<double>& v) const {
    with_stored_type(dtype, [&](auto stored) {
      write(stored, entries.xx, c, v.re);
      write(stored, entries.yy, c, v.im);
    });
  }

  CN_INLINE void set(int64_t c, const Mat2<double>& m) const {
    with_stored_type(dtype, [&](auto stored) {
      write(stored, entries.xx, c, m.xx);
      write(stored, entries.yy, c, m.yy);
      if (!entries.xy) return;
      write(stored, entries.xy, c, m.xy);
      write(stored, entries.yx, c, m.yx);
    });
  }

  // A number that serves as both off-diagonal entries gets the sum of their gradients.
  CN_INLINE void set_gradient(int64_t c, Mat2<double> m) const {
    if (entries.xy == entries.yx) m.xy = m.yx = m.xy + m.yx;
    set(c, m);
  }

  // Whether `value` stays finite when stored.
  CN_INLINE bool holds(double value) const {
    return -largest_finite(dtype) <= value && value <= largest_finite(dtype);
  }

 private:
  template <class Stored>
  CN_INLINE double read(Stored, const void* entry, int64_t c) const {
    return to_double(static_cast<const Stored*>(entry)[c * channel_stride]);
  }

  template <class Stored>
  CN_INLINE void write(Stored, void* entry, int64_t c, double value) const {
    static_cast<Stored*>(entry)[c * channel_stride] = round_to<Stored>(value);
  }
};

}  // namespace complexnorm
