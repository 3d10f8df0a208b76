// From a batch's moments to the whitening matrix, in float64.
#pragma once

#include "core/mat2.h"
#include "core/moments.h"
#include "core/number.h"

namespace complexnorm {

// What a set's samples are divided by. python/complexnorm/_core/call.py has the same numbers.
enum class Statistic {
  kWhiten,    // the root of their covariance
  kSplit,     // each part's deviation
  kCircular,  // their deviation in the plane, which keeps the phase
  kRms,       // their root mean square, with the mean left in
};

// What the statistic sees of a covariance. The map is linear and its own adjoint, so it also takes
// a gradient back.
template <class T>
CN_INLINE Mat2<T> as_used(const Mat2<T>& m, Statistic statistic) {
  if (statistic == Statistic::kWhiten) return m;
  return statistic == Statistic::kSplit ? diagonal(m.xx, m.yy) : diagonal(trace(m), trace(m));
}

template <class T>
struct StatisticsOf {
  T count;  // over all ranks; 0 with running statistics
  Vec2<T> mean;
  Mat2<T> covariance;  // biased, without eps
  Mat2<T> whitening;
};

// What a forward leaves for its backward: one row of the (sets, 11) `statistics` tensor.
using Statistics = StatisticsOf<double>;

template <class T>
struct RowStatisticsOf {
  Vec2<T> mean;
  Sym2<T> whitening;
};

// The same for layer norm, whose sets may be so small that eleven numbers would outweigh them.
using RowStatistics = RowStatisticsOf<double>;

// The least determinant, relative to the product of the variances, that rounding can resolve.
constexpr double kFloat64Floor = 0x1p-48;
constexpr double kFloat32Floor = 0x1p-22;

// (V + eps I)^(-1/2) = adj(M + s I) / (s t), where M = V + eps I, s^2 = det M, t^2 = tr M + 2 s.
template <class T>
CN_INLINE Mat2<T> inverse_root(const Mat2<T>& v, double eps, double floor) {
  T a = at_least(v.xx, T(0)), b = v.xy, d = at_least(v.yy, T(0));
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
CN_INLINE StatisticsOf<T> batch_statistics(MomentsOf<T> moments, double eps, Statistic statistic,
                                           int correction) {
  const double count = common_value(moments.count);
  if (statistic == Statistic::kSplit) moments.m2.xy = T(0);  // in the running covariance too
  if (statistic == Statistic::kRms) {
    moments = {moments.count, {}, moments.m2 + moments.count * outer(moments.mean)};
  }
  Mat2<T> m2 = as_matrix(moments.m2);
  Mat2<T> used = T(1 / degrees_of_freedom(count, correction)) * as_used(m2, statistic);
  return {moments.count, moments.mean, T(1 / degrees_of_freedom(count, 0)) * m2,
          inverse_root(used, eps, kFloat64Floor)};
}

}  // namespace complexnorm
