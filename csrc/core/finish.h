// The finish phase: from a channel's sums to the map that the apply phase evaluates, in float64.
// Real is the type of the arithmetic on samples: double for float64 data, and otherwise float.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/jobs.h"
#include "core/mat2.h"
#include "core/pointwise.h"
#include "core/statistics.h"

namespace complexnorm {

// The power of two at or below x, kept within [2^-126, 1].
CN_INLINE double frame_scale(double x) {
  const double clamped = x < 1 ? at_least(x, 0x1p-126) : 1;
  return bit_cast<double>(bit_cast<uint64_t>(clamped) & 0x7ff0000000000000);
}

// Whitening in two steps: `frame` centres and scales a sample, and `to_white` does the rest.
template <class Real>
struct Centring {
  Frame<Real> frame;
  Affine<double> to_white;
};

// For z = whitening (x - origin). The frame subtracts the origin as Real can hold it, and the
// remainder moves into the offset, so a large mean costs neither accuracy nor work per sample.
template <class Real>
CN_INLINE Centring<Real> centring(const Vec2<double>& origin, const Mat2<double>& whitening) {
  // Each part's spread is the size of its row in the inverse of `whitening`.
  const double det = fabs(determinant(whitening));
  const Vec2<double> scale{frame_scale(det / (fabs(whitening.yy) + fabs(whitening.xy))),
                           frame_scale(det / (fabs(whitening.yx) + fabs(whitening.xx)))};
  const Vec2<double> held = cast<double>(cast<Real>(origin));
  const Vec2<double> shift{-held.re * scale.re, -held.im * scale.im};
  return {{cast<Real>(scale), cast<Real>(shift)},
          {whitening * diagonal(1 / scale.re, 1 / scale.im), whitening * (held - origin)}};
}

template <class Real>
CN_INLINE ForwardMap<Real> forward_map(const Centring<Real>& centred, const Parameters& parameters,
                                       int64_t c) {
  const Affine<double> affine = compose(parameters.weight(c), centred.to_white, parameters.bias(c));
  return {centred.frame, cast<Real>(affine), Real(parameters.slope(c))};
}

// Saves the channel's statistics and updates the running ones. `moments` is read only if the job
// has a reduce phase.
template <class Real>
CN_INLINE ForwardMap<Real> finish_forward(const ForwardJob& job, int64_t c, Moments moments) {
  if (job.gathered) {
    moments = {};
    for (int64_t rank = 0; rank < job.ranks; ++rank) {
      moments = merge(moments, job.gathered[rank * job.geometry.channels + c]);
    }
  }
  const Mode& mode = job.mode;
  const Statistics statistics =
      mode.batch_statistics ? batch_statistics(moments, job.eps, mode.whiten, mode.correction)
                            : running_statistics(job.running, c, job.eps, mode.whiten);
  if (job.statistics) job.statistics[c] = statistics;
  if (mode.batch_statistics && job.running.mean && can_update(statistics)) {
    const bool stored = update(job.running, job.update_rule, c, statistics);
    if (c == 0) job.update_rule.count_batch(stored);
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

// Whether the channel's whitened samples can be recovered from an output rounded to `dtype`.
CN_INLINE bool is_invertible(const Parameters& parameters, int64_t c, DType dtype) {
  const auto length = [](double a, double b) { return sqrt(a * a + b * b); };
  const Mat2<double> w = parameters.weight(c);
  const Vec2<double> bias = parameters.bias(c);
  const double slope = parameters.slope(c);
  const double largest = (length(trace(w), w.xy - w.yx) + length(w.xx - w.yy, w.xy + w.yx)) / 2;
  const double smallest = fabs(determinant(w)) / largest;  // singular values
  const StorageError error = storage_error(dtype);
  const double noise = error.relative * (largest + length(bias.re, bias.im)) +
                       error.absolute / (slope < 1 ? slope : 1);
  return slope > 0 && noise <= error.tolerated * smallest;
}

template <class Real>
CN_INLINE Centring<Real> backward_centring(const BackwardJob& job, int64_t c) {
  return job.saved_is_output
             ? centring<Real>(job.parameters.bias(c), inverse(job.parameters.weight(c)))
             : centring<Real>(job.statistics[c].mean, job.statistics[c].whitening);
}

template <class Real>
CN_INLINE Recovery<Real> recovery(const Centring<Real>& centred, const Parameters& parameters,
                                  int64_t c) {
  return {forward_map(centred, parameters, c), Real(1 / parameters.slope(c))};
}

// What the reduce phase of backward needs for a channel.
template <class Real>
CN_INLINE Recovery<Real> recovery(const BackwardJob& job, int64_t c) {
  return recovery(backward_centring<Real>(job, c), job.parameters, c);
}

// Solves the Sylvester equation S K + K S = H S + S H^T, for any multiple S of the covariance's
// root. The only divisor is a positive trace.
CN_INLINE Mat2<double> whitening_gradient(const Mat2<double>& h, const Mat2<double>& root) {
  const Mat2<double> quarter_turn{0, 1, -1, 0};
  return transpose(h) + ((h.xy - h.yx) / trace(root)) * (quarter_turn * root);
}

// Stores the parameter gradients that were asked for. `sums` is zero if the job has no reduce
// phase. With batch statistics dx = (W R)^T (g - mean g) - R K z; with running ones, (W R)^T g.
template <class Real>
CN_INLINE BackwardMap<Real> finish_backward(const BackwardJob& job, int64_t c,
                                            const GradientSums<double>& sums) {
  // Callers test invertibility first, except where they cannot read the answer from the device.
  const bool lost = job.saved_is_output && !is_invertible(job.parameters, c, job.geometry.dtype);
  const double poison = lost ? double{NAN} : 1.0;

  const Centring<Real> centred = backward_centring<Real>(job, c);
  const Affine<double>& to_white = centred.to_white;
  const AffineGradients own_sums{
      poison * (sums.product * transpose(to_white.matrix) + outer(sums.gradient, to_white.offset)),
      poison * sums.gradient};
  if (job.grad_weight) job.grad_weight.set_gradient(c, own_sums.weight);
  if (job.grad_bias) job.grad_bias.set(c, own_sums.bias);
  if (job.grad_slope) job.grad_slope.set(c, poison * sums.slope);
  if (job.own_sums) job.own_sums[c] = own_sums;

  const Mat2<double> w = job.parameters.weight(c), r = job.statistics[c].whitening;
  const Mat2<double> gain = poison * transpose(w * r);
  const Recovery<Real> to_forward = recovery(centred, job.parameters, c);
  if (!job.mode.batch_statistics) return {to_forward, cast<Real>(gain), {}};

  const double count = job.statistics[c].count;
  if (count < 2) return {to_forward, {}, {}};  // a lone sample maps to the bias, whatever its value
  const AffineGradients total = job.all_sums ? job.all_sums[c] : own_sums;
  const Mat2<double> h = (1 / (count - job.mode.correction)) * (transpose(w) * total.weight);
  const Mat2<double> k =
      job.mode.whiten ? whitening_gradient(h, adjugate(r)) : diagonal(h.xx, h.yy);
  const Affine<double> from_sample =
      compose(-1.0 * (r * k), to_white, (-1 / count) * (gain * total.bias));
  return {to_forward, cast<Real>(gain), cast<Real>(from_sample)};
}

}  // namespace complexnorm
