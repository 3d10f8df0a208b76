// The finish phase: from a cell's sums to the map that the apply phase evaluates, in float64.
// Real is the type of the arithmetic on samples: double for float64 data, and otherwise float. The
// caller rounds the maps to it.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/jobs.h"
#include "core/mat2.h"
#include "core/number.h"
#include "core/pointwise.h"
#include "core/statistics.h"

namespace complexnorm {

// Where the finish phase finds what belongs to a cell, or to one cell in each lane.
template <class Channels>
struct Cell {
  Channels channel;  // in the parameters and the running statistics
  Channels set;      // in the saved statistics
  Channels term;     // in the job's gradients: the channel, unless they are summed over batches
  bool saves_statistics;
};

// A power of two within a factor of two of a / b, kept within [2^-126, 1].
template <class T>
CN_INLINE T frame_scale(const T& a, const T& b) {
  T x = a * inverse_power_of_two_below(b);
  return power_of_two_below(select(x < T(1), at_least(x, T(0x1p-126)), T(1)));
}

// Whitening in two steps: `frame` centres and scales a sample, and `to_white` does the rest.
template <class T>
struct Centring {
  Frame<T> frame;
  Affine<T> to_white;
};

// For z = whitening (x - origin). The frame subtracts the origin as Real can hold it, and the
// remainder moves into the offset, so a large mean costs neither accuracy nor work per sample.
template <class Real, class T>
CN_INLINE Centring<T> centring(const Vec2<T>& origin, const Mat2<T>& whitening) {
  // Each part's spread is the size of its row in the inverse of `whitening`.
  T det = magnitude(determinant(whitening));
  Vec2<T> scale{frame_scale(det, magnitude(whitening.yy) + magnitude(whitening.xy)),
                frame_scale(det, magnitude(whitening.yx) + magnitude(whitening.xx))};
  Vec2<T> held{rounded_to<Real>(origin.re), rounded_to<Real>(origin.im)};
  Mat2<T> unscale =
      diagonal(inverse_power_of_two_below(scale.re), inverse_power_of_two_below(scale.im));
  return {{scale, {-held.re * scale.re, -held.im * scale.im}},
          {whitening * unscale, whitening * (held - origin)}};
}

template <class Channels, class T>
CN_INLINE ForwardMap<T> forward_map(const Centring<T>& centred, const Parameters& parameters,
                                    const Channels& c) {
  return {centred.frame,
          compose(Affine<T>{parameters.weight(c), parameters.bias(c)}, centred.to_white),
          parameters.slope(c)};
}

// Saves the statistics and updates the running ones. `moments` are those of the cell's set, and
// are read only if the job has a reduce phase.
template <class Channels, class T>
CN_INLINE StatisticsOf<T> new_statistics(const ForwardJob& job, const Cell<Channels>& cell,
                                         MomentsOf<T> moments) {
  const Channels& c = cell.channel;
  if (job.gathered) {
    moments = {};
    for (int64_t rank = 0; rank < job.ranks; ++rank) {
      moments = merge(moments, c.load(job.gathered + rank * job.geometry.channels));
    }
  }
  const Mode& mode = job.mode;
  StatisticsOf<T> statistics =
      mode.batch_statistics ? batch_statistics(moments, job.eps, mode.statistic, mode.correction)
                            : running_statistics(job.running, c, job.eps, mode.statistic);
  if (job.statistics && cell.saves_statistics) cell.set.store(job.statistics, statistics);
  if (mode.batch_statistics && job.running.mean && can_update(statistics)) {
    update(job.running, job.update_rule, c, statistics);
    if (c.first == 0) job.update_rule.count_batch();
  }
  return statistics;
}

template <class Real, class Channels, class T>
CN_INLINE ForwardMap<T> finish_forward(const ForwardJob& job, const Cell<Channels>& cell,
                                       const MomentsOf<T>& moments) {
  StatisticsOf<T> statistics = new_statistics(job, cell, moments);
  return forward_map(centring<Real>(statistics.mean, statistics.whitening), job.parameters,
                     cell.channel);
}

struct StorageError {
  double relative, absolute;  // of rounding to the dtype
  double tolerated;           // in the whitened sample that is recovered from a stored output
};

CN_INLINE StorageError storage_error(DType dtype) {
  switch (dtype) {
    case DType::kFloat16: return {0x1p-11, 0x1p-25, 0x1p-5};
    case DType::kBFloat16: return {0x1p-8, 0x1p-126, 0x1p-3};
    case DType::kFloat32: return {0x1p-24, 0x1p-126, 0x1p-13};
    default: return {0x1p-53, 0x1p-500, 0x1p-36};
  }
}

template <class T>
CN_INLINE T length(const T& a, const T& b) {
  return square_root(a * a + b * b);
}

// The size of the whitened samples, up to 1, given the second moment of the centred ones. It is far
// below 1 where the variance is below eps, or running statistics are much wider than the data. This
// takes their mean square, which errs on the safe side.
template <class T>
CN_INLINE T white_size(const Mat2<T>& whitening, const Mat2<T>& moment) {
  T size = trace(whitening * moment * whitening) * 4;
  return at_least(select(size < T(1), size, T(1)), T(0x1p-60));
}

// Whether whitened samples of this size can be recovered from an output rounded to `dtype`.
template <class Channels, class T = NumberOf<Channels>>
CN_INLINE auto is_invertible(const Parameters& parameters, const Channels& c, DType dtype,
                             const T& size) {
  Mat2<T> w = parameters.weight(c);
  Vec2<T> bias = parameters.bias(c);
  T slope = parameters.slope(c);
  T largest = (length(trace(w), w.xy - w.yx) + length(w.xx - w.yy, w.xy + w.yx)) * 0.5;
  T smallest = magnitude(determinant(w)) / largest;  // singular values
  const StorageError error = storage_error(dtype);
  T noise = (largest * size + length(bias.re, bias.im)) * error.relative +
            T(error.absolute) / select(slope < T(1), slope, T(1));
  return (T(0) < slope) & (noise <= smallest * size * error.tolerated);
}

CN_INLINE bool is_invertible(const InvertibilityJob& job, const OneChannel& c) {
  double size = 1;
  if (job.moments && job.moments[c.first].count > 1) {
    const Moments moments = c.load(job.moments);
    const Mode& mode = job.mode;
    const Statistics batch = batch_statistics(moments, job.eps, mode.statistic, mode.correction);
    const Statistics used =
        mode.batch_statistics ? batch : running_statistics(job.running, c, job.eps, mode.statistic);
    size = white_size(used.whitening, batch.covariance + as_matrix(outer(batch.mean - used.mean)));
  }
  return is_invertible(job.parameters, c, job.dtype, size);
}

template <class Real, class Channels, class T>
CN_INLINE Centring<T> backward_centring(const BackwardJob& job, const Channels& c,
                                        const StatisticsOf<T>& statistics) {
  if (!job.saved_is_output) return centring<Real>(statistics.mean, statistics.whitening);
  return centring<Real>(job.parameters.bias(c), inverse(job.parameters.weight(c)));
}

template <class Channels, class T>
CN_INLINE Recovery<T> recovery(const Centring<T>& centred, const Parameters& parameters,
                               const Channels& c) {
  if (!parameters.activated) return {{centred.frame, {}, {}}, {}};  // the rest is not read
  ForwardMap<T> forward = forward_map(centred, parameters, c);
  return {forward, T(1) / forward.slope};
}

// What the reduce phase of backward needs for a cell.
template <class Real, class Channels>
CN_INLINE Recovery<NumberOf<Channels>> recovery(const BackwardJob& job,
                                                const Cell<Channels>& cell) {
  const Channels& c = cell.channel;
  return recovery(backward_centring<Real>(job, c, cell.set.load(job.statistics)), job.parameters,
                  c);
}

// Solves the Sylvester equation S K + K S = H S + S H^T, for any multiple S of the covariance's
// root. The only divisor is a positive trace.
template <class T>
CN_INLINE Mat2<T> whitening_gradient(const Mat2<T>& h, const Mat2<T>& root) {
  Mat2<T> quarter_turned{root.yx, root.yy, -root.xx, -root.xy};
  return transpose(h) + ((h.xy - h.yx) / trace(root)) * quarter_turned;
}

// A lone sample maps to the bias whatever its value, unless the mean is left in.
CN_INLINE bool maps_to_bias(double count, Statistic statistic) {
  return count < 2 && statistic != Statistic::kRms;
}

// With h = W^T g, the input's gradient is R h - R (mean(h) + K z). This is the second term, as a
// map of the whitened sample z. `sums` are those of h z^T and of h over the set.
template <class T>
CN_INLINE Affine<T> through_statistics(const AffineGradientsOf<T>& sums, const Mat2<T>& r,
                                       double count, const Mode& mode) {
  Mat2<T> h = T(1 / (count - mode.correction)) * sums.weight;
  Mat2<T> k = mode.statistic == Statistic::kWhiten ? whitening_gradient(h, adjugate(r))
                                                   : as_used(h, mode.statistic);
  Vec2<T> offset = mode.statistic == Statistic::kRms ? Vec2<T>{} : T(-1 / count) * (r * sums.bias);
  return {T(-1) * (r * k), offset};
}

// The finish phase of backward has two steps. Between them, the cells of a set add up their shares.
template <class Real, class Channels>
class BackwardFinish {
  using T = NumberOf<Channels>;

 public:
  CN_INLINE BackwardFinish(const BackwardJob& job, const Cell<Channels>& cell)
      : job_(job),
        cell_(cell),
        statistics_(cell.set.load(job.statistics)),
        centred_(backward_centring<Real>(job, cell.channel, statistics_)),
        weight_(job.parameters.weight(cell.channel)) {
    // Callers test invertibility first, except where they cannot read the answer from the device.
    if (job.saved_is_output) {
      // The margin keeps this test from failing where the caller's passed.
      const bool knows_size = job.gradients.weight && job.mode.batch_statistics && !job.own_sums;
      T size = knows_size ? white_size(statistics_.whitening, T(2) * statistics_.covariance) : T(1);
      poison_ = select(is_invertible(job.parameters, cell.channel, job.geometry.dtype, size), T(1),
                       T(double{NAN}));
    }
  }

  // Stores the parameter gradients that were asked for, and returns the cell's share of the sums
  // for `through_statistics`. `sums` is zero if the job has no reduce phase.
  CN_INLINE AffineGradientsOf<T> share(const GradientSums<T>& sums) const {
    const Affine<T>& to_white = centred_.to_white;
    AffineGradientsOf<T> own{poison_ * (sums.product * transpose(to_white.matrix) +
                                        outer(sums.gradient, to_white.offset)),
                             poison_ * sums.gradient};
    job_.gradients.set(cell_.term, own, poison_ * sums.slope);
    if (job_.own_sums) cell_.channel.store(job_.own_sums, own);
    AffineGradientsOf<T> total = job_.all_sums ? cell_.channel.load(job_.all_sums) : own;
    return {transpose(weight_) * total.weight, transpose(weight_) * total.bias};
  }

  CN_INLINE BackwardMap<T> map(const AffineGradientsOf<T>& shares_of_set) const {
    const Mat2<T>& r = statistics_.whitening;
    Mat2<T> gain = poison_ * transpose(weight_ * r);
    Recovery<T> to_forward = recovery(centred_, job_.parameters, cell_.channel);
    if (!job_.mode.batch_statistics) return {to_forward, gain, {}};
    // Saved-tensor hooks may have rounded the saved count, so it serves only for other ranks'
    // samples.
    const Geometry& geometry = job_.geometry;
    const double count = job_.all_sums
                             ? common_value(statistics_.count)
                             : double(geometry.samples_per_cell() * geometry.set_channels);
    if (maps_to_bias(count, job_.mode.statistic)) return {to_forward, {}, {}};
    return {to_forward, gain,
            compose(through_statistics(shares_of_set, r, count, job_.mode), centred_.to_white)};
  }

 private:
  const BackwardJob& job_;
  const Cell<Channels>& cell_;
  StatisticsOf<T> statistics_;
  Centring<T> centred_;
  Mat2<T> weight_;
  T poison_{1.0};
};

}  // namespace complexnorm
