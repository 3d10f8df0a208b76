// The finish phase of cells: merges their partial sums, and hands the totals to the float64
// algebra.
#include "core/finish.h"
#include "cuda/partial_sums.cuh"
#include "cuda/phases.h"

namespace complexnorm::cuda {

template <class Sum>
PartialSums<Sum> of_cells(const Wave& wave, const Sum* sums) {
  return {sums, wave.cells(), 1, wave.tiling.sums_per_cell};
}

template <class Sum>
PartialSums<Sum> of_sets(const Wave& wave, const Sum* sums, int64_t per_cell) {
  const int64_t members = wave.tiling.geometry.set_channels;
  return {sums, wave.cells() / members, members, per_cell};
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    finish_moments_kernel(const PartialSums<Moments> partial, Moments* moments) {
  partial.for_each_total([&](int64_t place, const Moments& total) { moments[place] = total; });
}

template <class Real>
__global__ void __launch_bounds__(kThreads, kResidentBlocksWithAlgebra)
    finish_forward_kernel(const PartialSums<Moments> sets, const Wave wave, const ForwardJob job,
                          ForwardMap<Real>* maps) {
  sets.for_each_member([&](int64_t place, const Moments& total) {
    maps[place] = cast<Real>(finish_forward<Real>(job, wave.locate(place), total));
  });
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

// The channels whose terms one block adds up.
CN_INLINE int width_of(const GradientTerms& terms) {
  return smaller(kWarpSize, kThreads / terms.lanes);
}

CN_DEVICE void add_up(const GradientTerms& terms, int64_t block) {
  const int width = width_of(terms), lane = threadIdx.x / width;
  const int64_t c = block * width + threadIdx.x % width;
  const bool has_terms = c < terms.wave.count && lane < terms.lanes;
  __shared__ GradientTerms::Sum per_thread[kThreads];
  const GradientTerms::Sum total = merge_across_block(
      has_terms ? terms.add_up(c, lane) : GradientTerms::Sum{}, width, per_thread);
  if (has_terms && lane == 0) terms.store(c, total);
}

// Adds up what the cells of a group norm have left: in the first blocks their shares, over each
// set, and in the others their terms, over the batches.
template <class Real>
__global__ void __launch_bounds__(kThreads, kResidentBlocksWithAlgebra)
    finish_backward_groups_kernel(const PartialSums<AffineGradients> shares, const Wave wave,
                                  const BackwardJob job, BackwardMap<Real>* maps,
                                  const GradientTerms terms) {
  if (blockIdx.x >= shares.blocks) return add_up(terms, blockIdx.x - shares.blocks);
  shares.for_each_member([&](int64_t place, const AffineGradients& total) {
    const Cell<OneChannel> cell = wave.locate(place);
    maps[place] = cast<Real>(BackwardFinish<Real, OneChannel>(job, cell).map(total));
  });
}

void finish(const Wave& wave, const MomentsJob& job, const Moments* sums, cudaStream_t stream) {
  const auto cells = of_cells(wave, sums);
  launch(finish_moments_kernel, cells.blocks, stream, cells, job.moments + wave.first);
}

template <class Real>
void finish(const Wave& wave, const ForwardJob& job, const Moments* sums, ForwardMap<Real>* maps,
            cudaStream_t stream) {
  const auto sets = of_sets(wave, sums, wave.tiling.sums_per_cell);
  launch(finish_forward_kernel<Real>, sets.blocks, stream, sets, wave, job, maps);
}

template <class Real>
void finish(const Wave& wave, const BackwardJob& job, const GradientSums<double>* sums,
            AffineGradients* shares, const GradientTerms& terms, BackwardMap<Real>* maps,
            cudaStream_t stream) {
  BackwardJob into_terms = job;
  if (terms.results) into_terms.gradients = terms.as_gradients();
  const auto cells = of_cells(wave, sums);
  launch(finish_backward_kernel<Real>, cells.blocks, stream, cells, wave, into_terms, shares, maps);

  auto sets = of_sets(wave, shares, 1);
  if (!shares || !job.grad_input) sets.blocks = 0;
  launch(finish_backward_groups_kernel<Real>,
         sets.blocks + ceil_div(terms.wave.count, width_of(terms)), stream, sets, wave, job, maps,
         terms);
}

template void finish(const Wave&, const ForwardJob&, const Moments*, ForwardMap<float>*,
                     cudaStream_t);
template void finish(const Wave&, const ForwardJob&, const Moments*, ForwardMap<double>*,
                     cudaStream_t);
template void finish(const Wave&, const BackwardJob&, const GradientSums<double>*, AffineGradients*,
                     const GradientTerms&, BackwardMap<float>*, cudaStream_t);
template void finish(const Wave&, const BackwardJob&, const GradientSums<double>*, AffineGradients*,
                     const GradientTerms&, BackwardMap<double>*, cudaStream_t);

}  // namespace complexnorm::cuda
