// From moments or running statistics to the whitening matrix, in float64.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/channel_array.h"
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

// What the scatter of `count` samples is divided by. Never zero, even for a lone sample.
CN_INLINE double degrees_of_freedom(double count, int correction) {
  return at_least(count - correction, 1);
}

CN_INLINE Statistics batch_statistics(const Moments& moments, double eps, bool whiten,
                                      int correction) {
  const Sym2<double>& s = moments.scatter;
  const double cross = whiten ? s.xy : 0;
  const Mat2<double> scatter{s.xx, cross, cross, s.yy};
  const Mat2<double> used = (1 / degrees_of_freedom(moments.count, correction)) * scatter;
  return {moments.count, moments.mean, (1 / degrees_of_freedom(moments.count, 0)) * scatter,
          inverse_root(used, eps, kFloat64Floor)};
}

struct RunningStatistics {
  ChannelArray mean, covariance;

  // The rest says how a batch enters them.
  double momentum = 0;
  ChannelArray momentum_tensor;  // if present, it replaces `momentum`
  int correction = 1;
  double eps = 0;              // some other libraries store the covariance with eps in it
  int64_t* counter = nullptr;  // of batches
};

CN_INLINE Statistics global_statistics(const RunningStatistics& running, int64_t channel,
                                       double eps, bool whiten) {
  Mat2<double> v = running.covariance.matrix(channel);
  v.xy = v.yx = whiten ? (v.xy + v.yx) / 2 : 0;
  const double floor = running.covariance.dtype == DType::kFloat64 ? kFloat64Floor : kFloat32Floor;
  return {0, running.mean.vector(channel), v, inverse_root(v, eps, floor)};
}

// Leaves the channel as it was unless every new value is finite in its stored dtype.
CN_INLINE void update(const RunningStatistics& running, int64_t channel, const Statistics& batch) {
  if (batch.count < 2) return;
  if (channel == 0 && running.counter) ++*running.counter;
  const double f = running.momentum_tensor ? running.momentum_tensor.get(0) : running.momentum;
  const double unbias = batch.count / (batch.count - running.correction);
  const Vec2<double> mean = (1 - f) * running.mean.vector(channel) + f * batch.mean;
  const Mat2<double> v = (1 - f) * running.covariance.matrix(channel) +
                         (f * unbias) * (batch.covariance + diagonal(running.eps, running.eps));
  const ChannelArray& stored = running.covariance;
  if (running.mean.holds(mean.re) && running.mean.holds(mean.im) && stored.holds(v.xx) &&
      stored.holds(v.xy) && stored.holds(v.yx) && stored.holds(v.yy)) {
    running.mean.set(channel, mean);
    stored.set(channel, v);
  }
}

}  // namespace complexnorm
