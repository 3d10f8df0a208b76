// From a batch's moments to the whitening matrix, in float64.
#pragma once

#include <cmath>

#include "core/mat2.h"
#include "core/moments.h"

namespace complexnorm {

// What a forward leaves for its backward: one row of the (C, 11) `statistics` tensor.
struct Statistics {
  double count;  // over all ranks; 0 with running statistics
  Vec2<double> mean;
  Mat2<double> covariance;  // biased, without eps
  Mat2<double> whitening;
};

// The least determinant, relative to the product of the variances, that rounding can resolve.
constexpr double kFloat64Floor = 0x1p-48;
constexpr double kFloat32Floor = 0x1p-22;

// Unlike fmax, this keeps a NaN, so that a bad channel stays visibly bad.
CN_INLINE double at_least(double value, double least) { return value < least ? least : value; }

// (V + eps I)^(-1/2) = adj(M + s I) / (s t), where M = V + eps I, s^2 = det M, t^2 = tr M + 2 s.
CN_INLINE Mat2<double> inverse_root(const Mat2<double>& v, double eps, double floor) {
  const double a = at_least(v.xx, 0), d = at_least(v.yy, 0);
  const double b = v.xy * v.xy > a * d ? copysign(sqrt(a * d), v.xy) : v.xy;
  // Expanded, so that eps is not rounded away beside a large variance.
  const double det = at_least(a * d - b * b, 0) + eps * (a + d) + eps * eps;
  const double s = sqrt(at_least(det, floor * a * d));
  const double t = sqrt(a + d + 2 * eps + 2 * s);
  return (1 / (s * t)) * Mat2<double>{d + eps + s, -b, -b, a + eps + s};
}

// What the M2 of `count` samples is divided by. Never zero, even for a lone sample.
CN_INLINE double degrees_of_freedom(double count, int correction) {
  return at_least(count - correction, 1);
}

CN_INLINE Statistics batch_statistics(const Moments& moments, double eps, bool whiten,
                                      int correction) {
  const Sym2<double>& s = moments.m2;
  const double cross = whiten ? s.xy : 0;
  const Mat2<double> m2{s.xx, cross, cross, s.yy};
  const Mat2<double> used = (1 / degrees_of_freedom(moments.count, correction)) * m2;
  return {moments.count, moments.mean, (1 / degrees_of_freedom(moments.count, 0)) * m2,
          inverse_root(used, eps, kFloat64Floor)};
}

}  // namespace complexnorm
