// From a batch's moments to the whitening matrix, in float64.
#pragma once

#include "core/mat2.h"
#include "core/moments.h"
#include "core/number.h"

namespace complexnorm {

template <class T>
struct StatisticsOf {
  T count;  // over all ranks; 0 with running statistics
  Vec2<T> mean;
  Mat2<T> covariance;  // biased, without eps
  Mat2<T> whitening;
};

// What a forward leaves for its backward: one row of the (C, 11) `statistics` tensor.
using Statistics = StatisticsOf<double>;

// The least determinant, relative to the product of the variances, that rounding can resolve.
constexpr double kFloat64Floor = 0x1p-48;
constexpr double kFloat32Floor = 0x1p-22;

// (V + eps I)^(-1/2) = adj(M + s I) / (s t), where M = V + eps I, s^2 = det M, t^2 = tr M + 2 s.
template <class T>
CN_INLINE Mat2<T> inverse_root(const Mat2<T>& v, double eps, double floor) {
  T a = at_least(v.xx, T(0)), d = at_least(v.yy, T(0));
  T largest = square_root(a * d);
  T b = select(a * d < v.xy * v.xy, select(v.xy < T(0), -largest, largest), v.xy);
  // Expanded, so that eps is not rounded away beside a large variance.
  T det = at_least(a * d - b * b, T(0)) + (a + d) * eps + eps * eps;
  T s = square_root(at_least(det, a * floor * d));
  T t = square_root(a + d + 2 * eps + s * 2);
  return (T(1) / (s * t)) * Mat2<T>{d + eps + s, -b, -b, a + eps + s};
}

// What the M2 of `count` samples is divided by. Never zero, even for a lone sample.
CN_INLINE double degrees_of_freedom(double count, int correction) {
  return at_least(count - correction, 1.0);
}

template <class T>
CN_INLINE StatisticsOf<T> batch_statistics(const MomentsOf<T>& moments, double eps, bool whiten,
                                           int correction) {
  const double count = common_value(moments.count);
  T cross = whiten ? moments.m2.xy : T(0);
  Mat2<T> m2{moments.m2.xx, cross, cross, moments.m2.yy};
  Mat2<T> used = T(1 / degrees_of_freedom(count, correction)) * m2;
  return {moments.count, moments.mean, T(1 / degrees_of_freedom(count, 0)) * m2,
          inverse_root(used, eps, kFloat64Floor)};
}

}  // namespace complexnorm
