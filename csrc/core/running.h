// Running statistics: reading them, and moving them towards a batch's.
#pragma once

#include <cstdint>

#include "core/channel_array.h"
#include "core/mat2.h"
#include "core/statistics.h"

namespace complexnorm {

struct RunningStatistics {
  ChannelArray mean, covariance;
};

CN_INLINE Statistics running_statistics(const RunningStatistics& running, int64_t channel,
                                        double eps, bool whiten) {
  Mat2<double> v = running.covariance.matrix(channel);
  v.xy = v.yx = whiten ? (v.xy + v.yx) / 2 : 0;
  const double floor = running.covariance.dtype == DType::kFloat64 ? kFloat64Floor : kFloat32Floor;
  return {0, running.mean.vector(channel), v, inverse_root(v, eps, floor)};
}

// How a batch enters the running statistics.
struct UpdateRule {
  double momentum = 0;
  ChannelArray momentum_tensor;  // if present, it replaces `momentum`
  bool is_cumulative = false;    // the plain mean over the batches that the counters have counted
  int correction = 1;
  double eps = 0;  // some other libraries store the covariance with eps in it
  // Optional. They are the same counter, unless a layer is made of a real batch norm for each part.
  Vec2<int64_t*> counters{};

  // The batch's share in each part's statistics.
  CN_INLINE Vec2<double> share() const {
    if (is_cumulative) return {1 / double(*counters.re + 1), 1 / double(*counters.im + 1)};
    const double both = momentum_tensor ? momentum_tensor.scalar(0) : momentum;
    return {both, both};
  }

  // A cumulative mean forgets its initial values only in the batch that has a share of 1. So its
  // counter stays at 0 until a batch has been stored in every channel.
  CN_INLINE void count_batch(bool stored_in_every_channel) const {
    const auto count = [&](int64_t* counter) {
      if (counter && (!is_cumulative || stored_in_every_channel || *counter > 0)) ++*counter;
    };
    count(counters.re);
    if (counters.im != counters.re) count(counters.im);
  }
};

// With fewer samples there is no unbiased covariance, and the batch changes no state.
CN_INLINE bool can_update(const Statistics& batch) { return batch.count >= 2; }

// Leaves the channel as it was, and returns false, unless every new value is finite when stored.
CN_INLINE bool update(const RunningStatistics& running, const UpdateRule& rule, int64_t channel,
                      const Statistics& batch) {
  const Vec2<double> f = rule.share();
  const Mat2<double> taken = diagonal(f.re, f.im), kept = diagonal(1 - f.re, 1 - f.im);
  const double unbias = batch.count / (batch.count - rule.correction);
  const Vec2<double> mean = kept * running.mean.vector(channel) + taken * batch.mean;
  const Mat2<double> v = kept * running.covariance.matrix(channel) +
                         (unbias * taken) * (batch.covariance + diagonal(rule.eps, rule.eps));
  const ChannelArray& stored = running.covariance;
  const bool is_finite = running.mean.holds(mean.re) && running.mean.holds(mean.im) &&
                         stored.holds(v.xx) && stored.holds(v.xy) && stored.holds(v.yx) &&
                         stored.holds(v.yy);
  if (is_finite) {
    running.mean.set(channel, mean);
    stored.set(channel, v);
  }
  return is_finite;
}

}  // namespace complexnorm
