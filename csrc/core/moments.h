// Mean and M2, the sum of squared deviations: summed around a pivot within a block, and merged in
// float64 across blocks and ranks.
#pragma once

#include "core/mat2.h"
#include "core/number.h"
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

template <class T>
CN_INLINE OffsetSums<T> merge(const OffsetSums<T>& a, const OffsetSums<T>& b) {
  return {a.first + b.first, a.second + b.second};
}

template <class T>
struct MomentsOf {
  T count;
  Vec2<T> mean;
  Sym2<T> m2;  // sum of (x - mean)(x - mean)^T
};

// Also one row of the (C, 6) tensor that synchronised layers exchange.
using Moments = MomentsOf<double>;

// `count` must be positive.
CN_INLINE Moments to_moments(const OffsetSums<double>& sums, const Vec2<double>& pivot,
                             double count) {
  const Vec2<double> shift = (1 / count) * sums.first;
  return {count, pivot + shift, sums.second + -count * outer(shift)};
}

// Offsets may first be summed in float32, kTermsPerFlush at a time. This says whether the result
// can be kept; otherwise the block is summed again in float64.
//
// float32 errs by a few units of 2^-24 in `sums`. M2 is what remains when the mean is taken out of
// them, and its determinant what remains when the correlation is. If those steps cancel at most 8
// bits, the whitening matrix is still more accurate than 16-bit output can show. float32 output
// allows 2 bits. Sums that have overflowed fail the test, and so do those of subnormal squares,
// whose lost digits a float64 running covariance would show. A variance under 1e-45 may pass as 0.
CN_INLINE bool is_accurate_in_float32(const OffsetSums<double>& sums, const Moments& moments,
                                      bool is_16_bit) {
  const double least_remainder = is_16_bit ? 0x1p-8 : 0x1p-2, least_sum = moments.count * 0x1p-110;
  const Sym2<double>&raw = sums.second, &m2 = moments.m2;
  return raw.xx + raw.yy <= largest_finite(DType::kFloat64) &&
         (raw.xx >= least_sum || raw.xx == 0) && (raw.yy >= least_sum || raw.yy == 0) &&
         m2.xx >= least_remainder * raw.xx && m2.yy >= least_remainder * raw.yy &&
         m2.xx * m2.yy - m2.xy * m2.xy >= least_remainder * raw.xx * raw.yy;
}

// Chan's formula.
template <class T>
CN_INLINE MomentsOf<T> merge(const MomentsOf<T>& a, const MomentsOf<T>& b) {
  const double count_a = common_value(a.count), count_b = common_value(b.count);
  if (count_a == 0) return b;
  if (count_b == 0) return a;
  const double count = count_a + count_b, share = count_b / count;
  Vec2<T> gap = b.mean - a.mean;
  return {T(count), a.mean + T(share) * gap, a.m2 + b.m2 + T(count_a * share) * outer(gap)};
}

}  // namespace complexnorm
