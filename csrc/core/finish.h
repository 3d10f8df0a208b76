// The finish phase: from a channel's sums to the map that the apply phase evaluates, in float64.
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

// The power of two at or below x, kept within [2^-126, 1].
template <class T>
CN_INLINE T frame_scale(const T& x) {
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
  Vec2<T> scale{frame_scale(det / (magnitude(whitening.yy) + magnitude(whitening.xy))),
                frame_scale(det / (magnitude(whitening.yx) + magnitude(whitening.xx)))};
  Vec2<T> held{rounded_to<Real>(origin.re), rounded_to<Real>(origin.im)};
  return {{scale, {-held.re * scale.re, -held.im * scale.im}},
          {whitening * diagonal(T(1) / scale.re, T(1) / scale.im), whitening * (held - origin)}};
}

template <class Channels, class T>
CN_INLINE ForwardMap<T> forward_map(const Centring<T>& centred, const Parameters& parameters,
                                    const Channels& c) {
  return {centred.frame, compose(parameters.weight(c), centred.to_white, parameters.bias(c)),
          parameters.slope(c)};
}

// Saves the statistics and updates the running ones. `moments` is read only if the job has a reduce
// phase.
template <class Real, class Channels, class T>
CN_INLINE ForwardMap<T> finish_forward(const ForwardJob& job, const Channels& c,
                                       MomentsOf<T> moments) {
  if (job.gathered) {
    moments = {};
    for (int64_t rank = 0; rank < job.ranks; ++rank) {
      moments = merge(moments, c.load(job.gathered + rank * job.geometry.channels));
    }
  }
  const Mode& mode = job.mode;
  StatisticsOf<T> statistics =
      mode.batch_statistics ? batch_statistics(moments, job.eps, mode.whiten, mode.correction)
                            : running_statistics(job.running, c, job.eps, mode.whiten);
  if (job.statistics) c.store(job.statistics, statistics);
  if (mode.batch_statistics && job.running.mean && can_update(statistics)) {
    update(job.running, job.update_rule, c, statistics);
    if (c.first == 0) job.update_rule.count_batch();
  }
  return forward_map(centring<Real>(statistics.mean, statistics.whitening), job.parameters, c);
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

// Whether the channel's whitened samples can be recovered from an output rounded to `dtype`.
template <class Channels, class T = NumberOf<Channels>>
CN_INLINE auto is_invertible(const Parameters& parameters, const Channels& c, DType dtype) {
  Mat2<T> w = parameters.weight(c);
  Vec2<T> bias = parameters.bias(c);
  T slope = parameters.slope(c);
  T largest = (length(trace(w), w.xy - w.yx) + length(w.xx - w.yy, w.xy + w.yx)) * 0.5;
  T smallest = magnitude(determinant(w)) / largest;  // singular values
  const StorageError error = storage_error(dtype);
  T noise = (largest + length(bias.re, bias.im)) * error.relative +
            T(error.absolute) / select(slope < T(1), slope, T(1));
  return (T(0) < slope) & (noise <= smallest * error.tolerated);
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

// What the reduce phase of backward needs for a channel.
template <class Real, class Channels>
CN_INLINE Recovery<NumberOf<Channels>> recovery(const BackwardJob& job, const Channels& c) {
  return recovery(backward_centring<Real>(job, c, c.load(job.statistics)), job.parameters, c);
}

// Solves the Sylvester equation S K + K S = H S + S H^T, for any multiple S of the covariance's
// root. The only divisor is a positive trace.
template <class T>
CN_INLINE Mat2<T> whitening_gradient(const Mat2<T>& h, const Mat2<T>& root) {
  Mat2<T> quarter_turned{root.yx, root.yy, -root.xx, -root.xy};
  return transpose(h) + ((h.xy - h.yx) / trace(root)) * quarter_turned;
}

// Stores the parameter gradients that were asked for. `sums` is zero if the job has no reduce
// phase. With batch statistics dx = (W R)^T (g - mean g) - R K z; with running ones, (W R)^T g.
template <class Real, class Channels, class T>
CN_INLINE BackwardMap<T> finish_backward(const BackwardJob& job, const Channels& c,
                                         const GradientSums<T>& sums) {
  // Callers test invertibility first, except where they cannot read the answer from the device.
  T poison(1);
  if (job.saved_is_output) {
    poison = select(is_invertible(job.parameters, c, job.geometry.dtype), T(1), T(double{NAN}));
  }

  StatisticsOf<T> statistics = c.load(job.statistics);
  Centring<T> centred = backward_centring<Real>(job, c, statistics);
  const Affine<T>& to_white = centred.to_white;
  AffineGradientsOf<T> own{
      poison * (sums.product * transpose(to_white.matrix) + outer(sums.gradient, to_white.offset)),
      poison * sums.gradient};
  if (job.grad_weight) job.grad_weight.set_gradient(c, own.weight);
  if (job.grad_bias) job.grad_bias.set(c, own.bias);
  if (job.grad_slope) job.grad_slope.set(c, poison * sums.slope);
  if (job.own_sums) c.store(job.own_sums, own);

  Mat2<T> w = job.parameters.weight(c), r = statistics.whitening;
  Mat2<T> gain = poison * transpose(w * r);
  Recovery<T> to_forward = recovery(centred, job.parameters, c);
  if (!job.mode.batch_statistics) return {to_forward, gain, {}};

  const double count = common_value(statistics.count);
  if (count < 2) return {to_forward, {}, {}};  // a lone sample maps to the bias, whatever its value
  AffineGradientsOf<T> total = job.all_sums ? c.load(job.all_sums) : own;
  Mat2<T> h = T(1 / (count - job.mode.correction)) * (transpose(w) * total.weight);
  Mat2<T> k = job.mode.whiten ? whitening_gradient(h, adjugate(r)) : diagonal(h.xx, h.yy);
  return {to_forward, gain,
          compose(T(-1) * (r * k), to_white, T(-1 / count) * (gain * total.bias))};
}

}  // namespace complexnorm
