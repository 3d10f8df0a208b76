// The finish phase of each job, on as many cells or rows at once as a vector has float64 lanes.
#pragma once

#include <cstdint>

#include "core/finish.h"
#include "core/rows.h"
#include "cpu/passes.h"
#include "cpu/simd/channels.h"

namespace complexnorm::cpu {

template <class Isa, class Real>
struct Finish {
  using Channels = AdjacentChannels<Isa>;
  using T = typename Channels::Number;

  template <class Visit>
  static CN_INLINE void for_each_vector(int64_t count, Visit visit) {
    for (int64_t done = 0; done < count; done += Channels::kCount) {
      visit(Channels(done, count - done));
    }
  }

  // Lanes of one set save the same statistics, which does no harm within a thread.
  static CN_INLINE Cell<Channels> locate(const Geometry& geometry, const CellRun& run,
                                         const Channels& in_run) {
    const int64_t channel = run.first + in_run.first;
    return {in_run.from(channel),
            in_run.from(run.batch * geometry.channels + channel).sets(geometry.set_channels),
            in_run.from(geometry.batches > 1 ? run.place + in_run.first : channel),
            /*saves_statistics=*/true};
  }

  template <template <class> class Sum>
  static CN_INLINE Sum<T> total(const PartialSums<Sum<double>>& partial, const Channels& c) {
    Sum<T> sum{};
    for (int64_t tile = 0; tile < partial.tiles; ++tile) {
      sum = merge(sum, c.load(partial.sums + tile * partial.tile_stride));
    }
    return sum;
  }

  [[gnu::flatten]] static void moments(int64_t cells, const PartialSums<Moments>& partial,
                                       Moments* totals) {
    for_each_vector(cells, [&](const Channels& c) { c.store(totals, total(partial, c)); });
  }

  [[gnu::flatten]] static void forward(const ForwardJob& job, CellRun run,
                                       const PartialSums<Moments>& partial,
                                       ForwardMap<Real>* maps) {
    for_each_vector(run.count, [&](const Channels& c) {
      c.store(maps, finish_forward<Real>(job, locate(job.geometry, run, c), total(partial, c)));
    });
  }

  // Fills in only each map's recovery.
  [[gnu::flatten]] static void prepare_backward(const BackwardJob& job, CellRun run,
                                                BackwardMap<Real>* maps) {
    for_each_vector(run.count, [&](const Channels& c) {
      c.store(&maps->recovery, recovery<Real>(job, locate(job.geometry, run, c)),
              sizeof(*maps) / sizeof(Real));
    });
  }

  [[gnu::flatten]] static void backward(const BackwardJob& job, CellRun run, Steps steps,
                                        const PartialSums<GradientSums<double>>& partial,
                                        AffineGradients* shares, BackwardMap<Real>* maps) {
    for_each_vector(run.count, [&](const Channels& c) {
      Cell<Channels> cell = locate(job.geometry, run, c);
      BackwardFinish<Real, Channels> finish(job, cell);
      auto share = steps == Steps::kMap ? c.load(shares) : finish.share(total(partial, c));
      steps == Steps::kShare ? c.store(shares, share) : c.store(maps, finish.map(share));
    });
  }

  static constexpr Finishers<Real> kFinishers{moments, forward, prepare_backward, backward};

  [[gnu::flatten]] static void rows_forward(const RowForwardJob& job, const RowBlock& block,
                                            const PartialSums<Moments>& partial,
                                            Centring<PerRow<Real>>& maps) {
    for_each_vector(block.entries, [&](const Channels& r) {
      r.store_side_by_side(maps,
                           finish_forward<Real>(job, in_call(job, block, r), total(partial, r)));
    });
  }

  [[gnu::flatten]] static void prepare_rows_backward(const RowBackwardJob& job,
                                                     const RowBlock& block,
                                                     Centring<PerRow<Real>>& maps) {
    for_each_vector(block.entries, [&](const Channels& r) {
      r.store_side_by_side(maps, saved_centring<Real>(job, in_call(job, block, r)));
    });
  }

  [[gnu::flatten]] static void rows_backward(const RowBackwardJob& job, const RowBlock& block,
                                             const PartialSums<AffineGradients>& partial,
                                             RowBackwardMap<PerRow<Real>>& maps) {
    for_each_vector(block.entries, [&](const Channels& r) {
      r.store_side_by_side(maps,
                           finish_backward<Real>(job, in_call(job, block, r), total(partial, r)));
    });
  }

  template <class Job>
  static CN_INLINE Channels in_call(const Job& job, const RowBlock& block, const Channels& rows) {
    const int64_t groups = job.of_groups.count;
    return rows.from((block.first_entry + rows.first) * groups + block.group).apart(groups);
  }
};

}  // namespace complexnorm::cpu
