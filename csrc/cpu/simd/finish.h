// The finish phase of each job, on as many channels at once as a vector has float64 lanes.
#pragma once

#include <cstdint>

#include "core/finish.h"
#include "cpu/passes.h"
#include "cpu/simd/channels.h"

namespace complexnorm::cpu {

// Maps and partial sums are indexed from the first channel of the range.
template <class Isa, class Real>
struct Finish {
  using Channels = AdjacentChannels<Isa>;
  using T = typename Channels::Number;

  // Calls visit(channels of the call, the same as numbered in the range).
  template <class Visit>
  static CN_INLINE void for_each_vector(ChannelRange range, Visit visit) {
    for (int64_t done = 0; done < range.count; done += Channels::kCount) {
      const int64_t left = range.count - done;
      visit(Channels(range.first + done, left), Channels(done, left));
    }
  }

  template <template <class> class Sum>
  static CN_INLINE Sum<T> total(const PartialSums<Sum<double>>& partial, const Channels& c) {
    Sum<T> sum{};
    for (int64_t tile = 0; tile < partial.tiles; ++tile) {
      sum = merge(sum, c.load(partial.sums + tile * partial.tile_stride));
    }
    return sum;
  }

  [[gnu::flatten]] static void moments(const MomentsJob& job, ChannelRange range,
                                       const PartialSums<Moments>& partial) {
    for_each_vector(range, [&](const Channels& c, const Channels& in_range) {
      c.store(job.moments, total(partial, in_range));
    });
  }

  [[gnu::flatten]] static void forward(const ForwardJob& job, ChannelRange range,
                                       const PartialSums<Moments>& partial,
                                       ForwardMap<Real>* maps) {
    for_each_vector(range, [&](const Channels& c, const Channels& in_range) {
      in_range.store(maps, finish_forward<Real>(job, c, total(partial, in_range)));
    });
  }

  // Fills in only each map's recovery.
  [[gnu::flatten]] static void prepare_backward(const BackwardJob& job, ChannelRange range,
                                                BackwardMap<Real>* maps) {
    for_each_vector(range, [&](const Channels& c, const Channels& in_range) {
      in_range.store(&maps->recovery, recovery<Real>(job, c), sizeof(*maps) / sizeof(Real));
    });
  }

  [[gnu::flatten]] static void backward(const BackwardJob& job, ChannelRange range,
                                        const PartialSums<GradientSums<double>>& partial,
                                        BackwardMap<Real>* maps) {
    for_each_vector(range, [&](const Channels& c, const Channels& in_range) {
      in_range.store(maps, finish_backward<Real>(job, c, total(partial, in_range)));
    });
  }

  static constexpr Finishers<Real> kFinishers{moments, forward, prepare_backward, backward};
};

}  // namespace complexnorm::cpu
