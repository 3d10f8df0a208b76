// Layer and RMS norm: each row has its own statistics, and each column its own parameters.
//
// The weight varies within a row, so it cannot be folded into the row's map. Whitening and the
// affine map stay two steps, and backward takes the gradient through the weight first.
#pragma once

#include <cstdint>

#include "core/finish.h"
#include "core/jobs.h"

namespace complexnorm {

// A column's weight and bias, or their gradients.
constexpr int kNumbersPerColumn = sizeof(AffineGradients) / sizeof(double);

// The work on each sample.

template <class T>
CN_INLINE Vec2<T> whiten(const Centring<T>& row, const Vec2<T>& x) {
  return evaluate(row.to_white, centre(row.frame, x));
}

// W^T g, the gradient with respect to the whitened sample.
template <class T>
CN_INLINE Vec2<T> through_weight(const Mat2<T>& weight, const Vec2<T>& g) {
  return {multiply_add(weight.xx, g.re, weight.yx * g.im),
          multiply_add(weight.xy, g.re, weight.yy * g.im)};
}

// Down a column this gives the parameters' gradients. Along a row, with W^T g for g, it gives the
// sums from which the gradient through the statistics follows.
template <class T>
CN_INLINE void accumulate(AffineGradientsOf<T>& sums, const Vec2<T>& g, const Vec2<T>& z) {
  Mat2<T>& p = sums.weight;
  p.xx = multiply_add(g.re, z.re, p.xx);
  p.xy = multiply_add(g.re, z.im, p.xy);
  p.yx = multiply_add(g.im, z.re, p.yx);
  p.yy = multiply_add(g.im, z.im, p.yy);
  sums.bias = sums.bias + g;
}

// dx = from_gradient W^T g + from_sample(centre(x))
template <class T>
struct RowBackwardMap {
  Frame<T> frame;
  Mat2<T> from_gradient;
  Affine<T> from_sample;
};

template <class T>
CN_INLINE Vec2<T> backward_sample(const RowBackwardMap<T>& row, const Mat2<T>& weight,
                                  const Vec2<T>& g, const Vec2<T>& x) {
  return multiply_add(row.from_gradient, through_weight(weight, g),
                      evaluate(row.from_sample, centre(row.frame, x)));
}

template <class To, class From>
CN_INLINE Centring<To> cast(const Centring<From>& row) {
  return {cast<To>(row.frame), cast<To>(row.to_white)};
}

template <class To>
CN_INLINE RowBackwardMap<To> cast(const RowBackwardMap<double>& row) {
  return {cast<To>(row.frame), cast<To>(row.from_gradient), cast<To>(row.from_sample)};
}

// The finish phase. `rows` selects rows as a Channels type selects channels.

template <class Job, class Rows, class T = NumberOf<Rows>>
CN_INLINE RowStatisticsOf<T> saved_statistics(const Job& job, const Rows& rows) {
  if (job.statistics) return rows.load(job.statistics);
  StatisticsOf<T> statistics = rows.load(job.of_groups.statistics);
  const Mat2<T>& r = statistics.whitening;
  return {statistics.mean, {r.xx, r.xy, r.yy}};
}

template <class Real, class Job, class Rows, class T = NumberOf<Rows>>
CN_INLINE Centring<T> saved_centring(const Job& job, const Rows& rows) {
  RowStatisticsOf<T> statistics = saved_statistics(job, rows);
  return centring<Real>(statistics.mean, as_matrix(statistics.whitening));
}

template <class Real, class Rows, class T>
CN_INLINE Centring<T> finish_forward(const RowForwardJob& job, const Rows& rows,
                                     const MomentsOf<T>& moments) {
  StatisticsOf<T> statistics = batch_statistics(moments, job.eps, job.statistic, 0);
  const Mat2<T>& r = statistics.whitening;
  if (job.statistics)
    rows.store(job.statistics, RowStatisticsOf<T>{statistics.mean, {r.xx, r.xy, r.yy}});
  if (job.of_groups.statistics) rows.store(job.of_groups.statistics, statistics);
  return centring<Real>(statistics.mean, r);
}

// dx = from_gradient W^T g + from_white(whiten(x))
template <class T>
struct WhiteBackwardMap {
  Mat2<T> from_gradient;
  Affine<T> from_white;
};

template <class T>
CN_INLINE WhiteBackwardMap<T> white_backward_map(const RowBackwardJob& job, const Mat2<T>& r,
                                                 const AffineGradientsOf<T>& sums) {
  const double count = job.geometry.channels;
  if (maps_to_bias(count, job.statistic)) return {};
  Mode mode;
  mode.statistic = job.statistic;
  return {r, through_statistics(sums, r, count, mode)};
}

template <class T>
CN_INLINE RowBackwardMap<T> backward_map(const WhiteBackwardMap<T>& white,
                                         const Centring<T>& centred) {
  return {centred.frame, white.from_gradient, compose(white.from_white, centred.to_white)};
}

template <class Real, class Rows, class T>
CN_INLINE RowBackwardMap<T> finish_backward(const RowBackwardJob& job, const Rows& rows,
                                            const AffineGradientsOf<T>& sums) {
  RowStatisticsOf<T> statistics = saved_statistics(job, rows);
  Mat2<T> r = as_matrix(statistics.whitening);
  return backward_map(white_backward_map(job, r, sums), centring<Real>(statistics.mean, r));
}

}  // namespace complexnorm
