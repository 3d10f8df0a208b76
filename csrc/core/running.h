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

template <class Channels, class T = NumberOf<Channels>>
CN_INLINE StatisticsOf<T> running_statistics(const RunningStatistics& running, const Channels& c,
                                             double eps, Statistic statistic) {
  Mat2<T> v = running.covariance.matrix(c);
  v.xy = v.yx = statistic == Statistic::kSplit ? T(0) : (v.xy + v.yx) * 0.5;
  const double floor = running.covariance.dtype == DType::kFloat64 ? kFloat64Floor : kFloat32Floor;
  // Rounding, or a checkpoint from elsewhere, may have left a matrix that is no covariance.
  Mat2<T> used = as_used(v, statistic);
  T product = at_least(used.xx, T(0)) * at_least(used.yy, T(0));
  used.xy = select(product < used.xy * used.xy, copy_sign(square_root(product), used.xy), used.xy);
  return {T(0), running.mean.vector(c), v, inverse_root(used, eps, floor)};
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
    const double both = momentum_tensor ? momentum_tensor.scalar(OneChannel{0}) : momentum;
    return {both, both};
  }

  // A cumulative mean forgets its initial values only in the batch that has a share of 1. So its
  // counter stays at 0 until a batch has been stored in every channel.
  CN_INLINE void count_batch(bool stored_in_every_channel = true) const {
    const auto count = [&](int64_t* counter) {
      if (counter && (!is_cumulative || stored_in_every_channel || *counter > 0)) ++*counter;
    };
    count(counters.re);
    if (counters.im != counters.re) count(counters.im);
  }
};

// With fewer samples there is no unbiased covariance, and the batch changes no state.
template <class T>
CN_INLINE bool can_update(const StatisticsOf<T>& batch) {
  return common_value(batch.count) >= 2;
}

// Moves a running mean by at least the last place of float32, unless less is left. A smaller step
// would be rounded away, and leave the mean short of its goal by several places for good.
template <class T>
CN_INLINE T moved_towards(const T& goal, const T& old, double share, DType dtype) {
  T moved = old * (1 - share) + goal * share;
  if (dtype != DType::kFloat32 || share == 0) return moved;
  T distance = goal - old, least = magnitude(old) * 0x1p-23;
  T nudged = select(magnitude(distance) < least, goal, old + copy_sign(least, distance));
  return select(magnitude(distance) * share < least, nudged, moved);
}

// A channel keeps its values unless every new one is finite when stored. Returns whether they are.
template <class Channels, class T>
CN_INLINE auto update(const RunningStatistics& running, const UpdateRule& rule, const Channels& c,
                      const StatisticsOf<T>& batch) {
  const Vec2<double> f = rule.share();
  const double count = common_value(batch.count);
  Mat2<T> taken = diagonal(T(f.re), T(f.im)), kept = diagonal(T(1 - f.re), T(1 - f.im));
  Vec2<T> old_mean = running.mean.vector(c);
  Mat2<T> old = running.covariance.matrix(c);
  Vec2<T> mean{moved_towards(batch.mean.re, old_mean.re, f.re, running.mean.dtype),
               moved_towards(batch.mean.im, old_mean.im, f.im, running.mean.dtype)};
  Mat2<T> v = kept * old + (T(count / (count - rule.correction)) * taken) *
                               (batch.covariance + diagonal(T(rule.eps), T(rule.eps)));
  const ChannelArray& stored = running.covariance;
  const auto is_finite = running.mean.holds(mean.re) & running.mean.holds(mean.im) &
                         stored.holds(v.xx) & stored.holds(v.xy) & stored.holds(v.yx) &
                         stored.holds(v.yy);
  running.mean.set(
      c, Vec2<T>{select(is_finite, mean.re, old_mean.re), select(is_finite, mean.im, old_mean.im)});
  stored.set(c, Mat2<T>{select(is_finite, v.xx, old.xx), select(is_finite, v.xy, old.xy),
                        select(is_finite, v.yx, old.yx), select(is_finite, v.yy, old.yy)});
  return is_finite;
}

}  // namespace complexnorm
