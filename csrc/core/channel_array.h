// Parameters, their gradients and running statistics, read and written as float64.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "core/mat2.h"
#include "core/number.h"

namespace complexnorm {

// A scalar, a vector or a matrix per channel. Each entry has an address of its own, so the state of
// other libraries' layers is used where it lies, even if it is spread over several tensors. The
// dtype is a run-time value: this is touched once per channel, and need not multiply the kernels.
struct ChannelArray {
  // Channel 0's entries. A scalar is xx, and a vector or a diagonal matrix is (xx, yy). The two
  // off-diagonal entries of a symmetric matrix may have the same address, and so may the diagonal
  // ones of a real gain.
  Mat2<void*> entries{};
  int64_t channel_stride = 0;  // in elements
  DType dtype = DType::kFloat32;

  CN_INLINE explicit operator bool() const { return entries.xx != nullptr; }

  template <class Channels, class T = NumberOf<Channels>>
  CN_INLINE T scalar(const Channels& c) const {
    // Every instruction set reads the momentum as OneChannel, and so shares this lambda (inline.h).
    return with_stored_type(dtype, [&](auto stored) __attribute__((always_inline)) {
      return read(stored, entries.xx, c);
    });
  }

  template <class Channels, class T = NumberOf<Channels>>
  CN_INLINE Vec2<T> vector(const Channels& c) const {
    return with_stored_type(dtype, [&](auto stored) {
      return Vec2<T>{read(stored, entries.xx, c), read(stored, entries.yy, c)};
    });
  }

  template <class Channels, class T = NumberOf<Channels>>
  CN_INLINE Mat2<T> matrix(const Channels& c) const {
    return with_stored_type(dtype, [&](auto stored) {
      T xx = read(stored, entries.xx, c), yy = read(stored, entries.yy, c);
      if (!entries.xy) return diagonal(xx, yy);
      return Mat2<T>{xx, read(stored, entries.xy, c), read(stored, entries.yx, c), yy};
    });
  }

  template <class Channels>
  CN_INLINE void set(const Channels& c, const NumberOf<Channels>& value) const {
    with_stored_type(dtype, [&](auto stored) { write(stored, entries.xx, c, value); });
  }

  template <class Channels>
  CN_INLINE void set(const Channels& c, const Vec2<NumberOf<Channels>>& v) const {
    with_stored_type(dtype, [&](auto stored) {
      write(stored, entries.xx, c, v.re);
      write(stored, entries.yy, c, v.im);
    });
  }

  template <class Channels>
  CN_INLINE void set(const Channels& c, const Mat2<NumberOf<Channels>>& m) const {
    with_stored_type(dtype, [&](auto stored) {
      write(stored, entries.xx, c, m.xx);
      write(stored, entries.yy, c, m.yy);
      if (!entries.xy) return;
      write(stored, entries.xy, c, m.xy);
      write(stored, entries.yx, c, m.yx);
    });
  }

  // A number that serves as two entries gets the sum of their gradients.
  template <class Channels>
  CN_INLINE void set_gradient(const Channels& c, Mat2<NumberOf<Channels>> m) const {
    if (entries.xy == entries.yx) m.xy = m.yx = m.xy + m.yx;
    if (entries.xx == entries.yy) m.xx = m.yy = m.xx + m.yy;
    set(c, m);
  }

  // Whether `value` stays finite when stored: a mask of lanes, or an int. Callers join either with
  // &, which Clang warns of for a bool.
  template <class T>
  CN_INLINE auto holds(const T& value) const {
    return +(magnitude(value) <= T(largest_finite(dtype)));
  }

 private:
  template <class Stored, class Channels>
  CN_INLINE NumberOf<Channels> read(Stored, const void* entry, const Channels& c) const {
    return c.load(static_cast<const Stored*>(entry), channel_stride);
  }

  template <class Stored, class Channels>
  CN_INLINE void write(Stored, void* entry, const Channels& c,
                       const NumberOf<Channels>& value) const {
    c.store(static_cast<Stored*>(entry), channel_stride, value);
  }
};

}  // namespace complexnorm
