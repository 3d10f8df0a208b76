// The finish phase: merges each cell's partial sums, and hands the total to the float64 algebra.
// Where a set has several cells, one launch leaves their shares and a second one pools those.
#include <algorithm>

#include "core/finish.h"
#include "cuda/block.cuh"
#include "cuda/phases.h"

namespace complexnorm::cuda {

// Several sums for each of some units, which are cells or sets. A block takes `width` units, and
// shares out each one's sums among kThreads / width threads: merging a thousand in turn would take
// longer than the reduction did.
template <class Sum>
struct PartialSums {
  PartialSums(const Sum* sums, int64_t units, int64_t per_unit, int64_t unit_stride, int64_t stride)
      : sums(sums),
        units(units),
        per_unit(sums ? per_unit : 0),
        unit_stride(unit_stride),
        stride(stride),
        width(kThreads / std::max(kThreads / kWarpSize,
                                  power_of_two_at_least(this->per_unit / 2, kThreads))) {}

  static PartialSums of_cells(const Wave& wave, const Sum* sums) {
    return {sums, wave.cells(), wave.tiling.sums_per_cell, wave.sum_index(1, 0),
            wave.sum_index(0, 1)};
  }

  static PartialSums of_sets(const Wave& wave, const Sum* shares) {
    const int64_t members = wave.tiling.geometry.set_channels;
    return {shares, wave.cells() / members, members, members, 1};
  }

  int64_t blocks() const { return ceil_div(units, width); }

  // Calls finish(unit, total) in one thread for each unit. The whole block calls it.
  template <class Finish>
  CN_DEVICE void for_each_total(Finish finish) const {
    Sum total{};
    for_each_own([&](int64_t index) { total = merge(total, sums[index]); });
    __shared__ Sum per_thread[kThreads];
    if (per_unit > 1) total = merge_across_block(total, width, per_thread);
    if (unit() < units && int(threadIdx.x) < width) finish(unit(), total);
  }

  // Calls finish(index, total of its unit) for the index of each sum. The whole block calls it.
  template <class Finish>
  CN_DEVICE void for_each_member(Finish finish) const {
    __shared__ Sum totals[kWarpSize];
    for_each_total([&](int64_t, const Sum& total) { totals[threadIdx.x] = total; });
    __syncthreads();
    for_each_own([&](int64_t index) { finish(index, totals[threadIdx.x % width]); });
  }

  CN_DEVICE int64_t unit() const { return int64_t{blockIdx.x} * width + threadIdx.x % width; }

  template <class Visit>
  CN_DEVICE void for_each_own(Visit visit) const {
    for (int64_t k = threadIdx.x / width; unit() < units && k < per_unit; k += kThreads / width) {
      visit(unit() * unit_stride + k * stride);
    }
  }

  const Sum* sums;
  int64_t units, per_unit, unit_stride, stride;
  int width;
};

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    finish_moments_kernel(const PartialSums<Moments> partial, Moments* moments) {
  partial.for_each_total([&](int64_t place, const Moments& total) { moments[place] = total; });
}

template <class Real, bool kPools>
__global__ void __launch_bounds__(kThreads, kResidentBlocksWithAlgebra)
    finish_forward_kernel(const PartialSums<Moments> partial, const Wave wave, const ForwardJob job,
                          ForwardMap<Real>* maps) {
  const auto finish = [&](int64_t place, const Moments& total) {
    maps[place] = cast<Real>(finish_forward<Real>(job, wave.locate(place), total));
  };
  if constexpr (kPools) {
    partial.for_each_member(finish);
  } else {
    partial.for_each_total(finish);
  }
}

template <class Real>
__global__ void __launch_bounds__(kThreads, kResidentBlocksWithAlgebra)
    finish_backward_kernel(const PartialSums<GradientSums<double>> partial, const Wave wave,
                           const BackwardJob job, AffineGradients* shares,
                           BackwardMap<Real>* maps) {
  partial.for_each_total([&](int64_t place, const GradientSums<double>& total) {
    const Cell<OneChannel> cell = wave.locate(place);
    const BackwardFinish<Real, OneChannel> finish(job, cell);
    const AffineGradients share = finish.share(total);
    if (shares) {
      shares[place] = share;
    } else {
      maps[place] = cast<Real>(finish.map(share));
    }
  });
}

template <class Real>
__global__ void __launch_bounds__(kThreads, kResidentBlocksWithAlgebra)
    finish_backward_sets_kernel(const PartialSums<AffineGradients> shares, const Wave wave,
                                const BackwardJob job, BackwardMap<Real>* maps) {
  shares.for_each_member([&](int64_t place, const AffineGradients& total) {
    const Cell<OneChannel> cell = wave.locate(place);
    maps[place] = cast<Real>(BackwardFinish<Real, OneChannel>(job, cell).map(total));
  });
}

void finish(const Wave& wave, const MomentsJob& job, const Moments* sums, cudaStream_t stream) {
  const auto partial = PartialSums<Moments>::of_cells(wave, sums);
  launch(finish_moments_kernel, partial.blocks(), stream, partial, job.moments + wave.first);
}

template <class Real>
void finish(const Wave& wave, const ForwardJob& job, const Moments* sums, Moments* shares,
            ForwardMap<Real>* maps, cudaStream_t stream) {
  const auto cells = PartialSums<Moments>::of_cells(wave, sums);
  if (!shares) {
    return launch(finish_forward_kernel<Real, false>, cells.blocks(), stream, cells, wave, job,
                  maps);
  }
  launch(finish_moments_kernel, cells.blocks(), stream, cells, shares);
  const auto sets = PartialSums<Moments>::of_sets(wave, shares);
  launch(finish_forward_kernel<Real, true>, sets.blocks(), stream, sets, wave, job, maps);
}

template <class Real>
void finish(const Wave& wave, const BackwardJob& job, const GradientSums<double>* sums,
            AffineGradients* shares, BackwardMap<Real>* maps, cudaStream_t stream) {
  const auto cells = PartialSums<GradientSums<double>>::of_cells(wave, sums);
  launch(finish_backward_kernel<Real>, cells.blocks(), stream, cells, wave, job, shares, maps);
  if (!shares || !job.grad_input) return;
  const auto sets = PartialSums<AffineGradients>::of_sets(wave, shares);
  launch(finish_backward_sets_kernel<Real>, sets.blocks(), stream, sets, wave, job, maps);
}

template void finish(const Wave&, const ForwardJob&, const Moments*, Moments*, ForwardMap<float>*,
                     cudaStream_t);
template void finish(const Wave&, const ForwardJob&, const Moments*, Moments*, ForwardMap<double>*,
                     cudaStream_t);
template void finish(const Wave&, const BackwardJob&, const GradientSums<double>*, AffineGradients*,
                     BackwardMap<float>*, cudaStream_t);
template void finish(const Wave&, const BackwardJob&, const GradientSums<double>*, AffineGradients*,
                     BackwardMap<double>*, cudaStream_t);

}  // namespace complexnorm::cuda
