// Merges the partial sums that the blocks of a reduce launch have left, by a tree that follows from
// their number alone.
#pragma once

#include <algorithm>

#include "cuda/block.cuh"

namespace complexnorm::cuda {

// A unit is what gets one total: a cell, a row, or a set of several member cells. The sums are
// indexed [split][unit][member]. A block takes `width` units, and shares out each one's sums among
// kThreads / width threads: merging a thousand in turn would take longer than the reduction did.
template <class Sum>
struct PartialSums {
  // If `sums` is null, every total is zero.
  PartialSums(const Sum* sums, int64_t units, int64_t members, int64_t splits)
      : sums(sums),
        units(units),
        members(members),
        per_unit(sums ? members * splits : 0),
        width(kThreads /
              std::max(kThreads / kWarpSize,
                       power_of_two_at_least(std::max(per_unit, members) / 2, kThreads))),
        blocks(ceil_div(units, width)) {}

  // Calls finish(unit, total) in one thread for each unit. The whole block calls it.
  template <class Finish>
  CN_DEVICE void for_each_total(Finish finish) const {
    Sum total{};
    share_out(per_unit, [&](int64_t k) {
      total = merge(total, sums[(k / members * units + unit()) * members + k % members]);
    });
    __shared__ Sum per_thread[kThreads];
    if (per_unit > 1) total = merge_across_block(total, width, per_thread);
    if (unit() < units && int(threadIdx.x) < width) finish(unit(), total);
  }

  // Calls finish(index among all members, total of its unit) for each. The whole block calls it.
  template <class Finish>
  CN_DEVICE void for_each_member(Finish finish) const {
    __shared__ Sum totals[kWarpSize];
    for_each_total([&](int64_t, const Sum& total) { totals[threadIdx.x] = total; });
    __syncthreads();
    share_out(members,
              [&](int64_t k) { finish(unit() * members + k, totals[threadIdx.x % width]); });
  }

  CN_DEVICE int64_t unit() const { return int64_t{blockIdx.x} * width + threadIdx.x % width; }

  // Calls visit(k) for each k below `count`, in one of the unit's threads.
  template <class Visit>
  CN_DEVICE void share_out(int64_t count, Visit visit) const {
    for (int64_t k = threadIdx.x / width; unit() < units && k < count; k += kThreads / width)
      visit(k);
  }

  const Sum* sums;
  int64_t units, members, per_unit;
  int width;
  int64_t blocks;
};

}  // namespace complexnorm::cuda
