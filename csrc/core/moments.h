// Mean and M2, the sum of squared deviations, in float64: summed around a pivot within a tile,
// merged across tiles and ranks.
#pragma once

#include "core/mat2.h"
#include "core/pointwise.h"

namespace complexnorm {

// Sums over the offsets of samples from a pivot. With one of the samples as the pivot, a large mean
// does not cancel, and a constant channel has an M2 of exactly zero.
template <class T>
struct OffsetSums {
  Vec2<T> first;
  Sym2<T> second;
};

template <class T>
CN_INLINE void accumulate(OffsetSums<T>& sums, const Vec2<T>& offset) {
  sums.first = sums.first + offset;
  sums.second.xx = multiply_add(offset.re, offset.re, sums.second.xx);
  sums.second.xy = multiply_add(offset.re, offset.im, sums.second.xy);
  sums.second.yy = multiply_add(offset.im, offset.im, sums.second.yy);
}

// Also one row of the (C, 6) tensor that synchronised layers exchange.
struct Moments {
  double count;
  Vec2<double> mean;
  Sym2<double> m2;  // sum of (x - mean)(x - mean)^T
};

// `count` must be positive.
CN_INLINE Moments to_moments(const OffsetSums<double>& sums, const Vec2<double>& pivot,
                             double count) {
  const Vec2<double> shift = (1 / count) * sums.first;
  return {count, pivot + shift, sums.second + -count * outer(shift)};
}

// Chan's formula.
CN_INLINE Moments merge(const Moments& a, const Moments& b) {
  if (a.count == 0) return b;
  if (b.count == 0) return a;
  const double count = a.count + b.count;
  const double share = b.count / count;
  const Vec2<double> gap = b.mean - a.mean;
  return {count, a.mean + share * gap, a.m2 + b.m2 + (a.count * share) * outer(gap)};
}

}  // namespace complexnorm
