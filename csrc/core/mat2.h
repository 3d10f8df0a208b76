// Two-dimensional linear algebra over any number type: float, double or SIMD lanes.
#pragma once

#include "core/inline.h"

namespace complexnorm {

// A complex sample as the column (re, im).
template <class T>
struct Vec2 {
  T re, im;
};

// Row-major: xy is the weight of the input's imaginary part in the output's real part.
template <class T>
struct Mat2 {
  T xx, xy, yx, yy;
};

template <class T>
struct Sym2 {
  T xx, xy, yy;
};

// The map v -> matrix v + offset.
template <class T>
struct Affine {
  Mat2<T> matrix;
  Vec2<T> offset;
};

template <class T>
CN_INLINE Vec2<T> operator+(const Vec2<T>& a, const Vec2<T>& b) {
  return {a.re + b.re, a.im + b.im};
}

template <class T>
CN_INLINE Vec2<T> operator-(const Vec2<T>& a, const Vec2<T>& b) {
  return {a.re - b.re, a.im - b.im};
}

template <class T>
CN_INLINE Vec2<T> operator*(const T& s, const Vec2<T>& v) {
  return {s * v.re, s * v.im};
}

template <class T>
CN_INLINE Sym2<T> operator+(const Sym2<T>& a, const Sym2<T>& b) {
  return {a.xx + b.xx, a.xy + b.xy, a.yy + b.yy};
}

template <class T>
CN_INLINE Sym2<T> operator*(const T& s, const Sym2<T>& m) {
  return {s * m.xx, s * m.xy, s * m.yy};
}

template <class T>
CN_INLINE Mat2<T> operator+(const Mat2<T>& a, const Mat2<T>& b) {
  return {a.xx + b.xx, a.xy + b.xy, a.yx + b.yx, a.yy + b.yy};
}

template <class T>
CN_INLINE Mat2<T> operator*(const T& s, const Mat2<T>& m) {
  return {s * m.xx, s * m.xy, s * m.yx, s * m.yy};
}

template <class T>
CN_INLINE Vec2<T> operator*(const Mat2<T>& m, const Vec2<T>& v) {
  return {m.xx * v.re + m.xy * v.im, m.yx * v.re + m.yy * v.im};
}

template <class T>
CN_INLINE Mat2<T> operator*(const Mat2<T>& a, const Mat2<T>& b) {
  return {a.xx * b.xx + a.xy * b.yx, a.xx * b.xy + a.xy * b.yy,  //
          a.yx * b.xx + a.yy * b.yx, a.yx * b.xy + a.yy * b.yy};
}

// The map v -> g(f(v)).
template <class T>
CN_INLINE Affine<T> compose(const Affine<T>& g, const Affine<T>& f) {
  return {g.matrix * f.matrix, g.matrix * f.offset + g.offset};
}

template <class T>
CN_INLINE Mat2<T> outer(const Vec2<T>& a, const Vec2<T>& b) {
  return {a.re * b.re, a.re * b.im, a.im * b.re, a.im * b.im};
}

template <class T>
CN_INLINE Sym2<T> outer(const Vec2<T>& v) {
  return {v.re * v.re, v.re * v.im, v.im * v.im};
}

template <class T>
CN_INLINE Mat2<T> diagonal(const T& xx, const T& yy) {
  return {xx, T{}, T{}, yy};
}

template <class T>
CN_INLINE Mat2<T> as_matrix(const Sym2<T>& m) {
  return {m.xx, m.xy, m.xy, m.yy};
}

template <class T>
CN_INLINE Mat2<T> transpose(const Mat2<T>& m) {
  return {m.xx, m.yx, m.xy, m.yy};
}

template <class T>
CN_INLINE Mat2<T> adjugate(const Mat2<T>& m) {
  return {m.yy, -m.xy, -m.yx, m.xx};
}

template <class T>
CN_INLINE T trace(const Mat2<T>& m) {
  return m.xx + m.yy;
}

template <class T>
CN_INLINE T determinant(const Mat2<T>& m) {
  return m.xx * m.yy - m.xy * m.yx;
}

template <class T>
CN_INLINE Mat2<T> inverse(const Mat2<T>& m) {
  return (T(1) / determinant(m)) * adjugate(m);
}

template <class To, class From>
CN_INLINE Vec2<To> cast(const Vec2<From>& v) {
  return {To(v.re), To(v.im)};
}

template <class To, class From>
CN_INLINE Mat2<To> cast(const Mat2<From>& m) {
  return {To(m.xx), To(m.xy), To(m.yx), To(m.yy)};
}

template <class To, class From>
CN_INLINE Affine<To> cast(const Affine<From>& f) {
  return {cast<To>(f.matrix), cast<To>(f.offset)};
}

}  // namespace complexnorm
