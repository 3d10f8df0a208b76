// The finish phase: merges each channel's partial sums, and hands the total to the float64 algebra.
#include <algorithm>

#include "core/finish.h"
#include "cuda/block.cuh"
#include "cuda/phases.h"

namespace complexnorm::cuda {

// A wave's partial sums. A block takes `width` channels, and shares out each one's sums among
// kThreads / width threads: merging a thousand in turn would take longer than the reduction did.
template <class Sum>
struct PartialSums {
  PartialSums(const Wave& wave, const Sum* sums)
      : wave(wave),
        sums(sums),
        per_channel(sums ? wave.tiling.sums_per_channel : 0),
        width(kThreads /
              std::max(kThreads / kWarpSize, power_of_two_at_least(per_channel / 2, kThreads))) {}

  int64_t blocks() const { return ceil_div(wave.count, width); }

  // Calls finish(channel, total) in one thread for each channel. The whole block calls it.
  template <class Finish>
  CN_DEVICE void for_each_total(Finish finish) const {
    const int64_t channel = wave.first + int64_t{blockIdx.x} * width + threadIdx.x % width;
    const bool exists = channel < wave.first + wave.count;
    Sum total{};
    for (int64_t k = threadIdx.x / width; exists && k < per_channel; k += kThreads / width) {
      total = merge(total, sums[wave.sum_index(channel, k)]);
    }
    __shared__ Sum cells[kThreads];
    if (per_channel > 1) total = merge_across_block(total, width, cells);
    if (exists && int(threadIdx.x) < width) finish(channel, total);
  }

  Wave wave;
  const Sum* sums;
  int64_t per_channel;
  int width;
};

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    finish_moments_kernel(const PartialSums<Moments> partial, Moments* moments) {
  partial.for_each_total([&](int64_t c, const Moments& total) { moments[c] = total; });
}

template <class Real>
__global__ void __launch_bounds__(kThreads, kResidentBlocksWithAlgebra)
    finish_forward_kernel(const PartialSums<Moments> partial, const ForwardJob job,
                          ForwardMap<Real>* maps) {
  partial.for_each_total([&](int64_t c, const Moments& total) {
    maps[c - partial.wave.first] = cast<Real>(finish_forward<Real>(job, OneChannel{c}, total));
  });
}

template <class Real>
__global__ void __launch_bounds__(kThreads, kResidentBlocksWithAlgebra)
    finish_backward_kernel(const PartialSums<GradientSums<double>> partial, const BackwardJob job,
                           BackwardMap<Real>* maps) {
  partial.for_each_total([&](int64_t c, const GradientSums<double>& total) {
    maps[c - partial.wave.first] = cast<Real>(finish_backward<Real>(job, OneChannel{c}, total));
  });
}

void finish(const Wave& wave, const MomentsJob& job, const Moments* sums, cudaStream_t stream) {
  const PartialSums partial(wave, sums);
  launch(finish_moments_kernel, partial.blocks(), stream, partial, job.moments);
}

template <class Real>
void finish(const Wave& wave, const ForwardJob& job, const Moments* sums, ForwardMap<Real>* maps,
            cudaStream_t stream) {
  const PartialSums partial(wave, sums);
  launch(finish_forward_kernel<Real>, partial.blocks(), stream, partial, job, maps);
}

template <class Real>
void finish(const Wave& wave, const BackwardJob& job, const GradientSums<double>* sums,
            BackwardMap<Real>* maps, cudaStream_t stream) {
  const PartialSums partial(wave, sums);
  launch(finish_backward_kernel<Real>, partial.blocks(), stream, partial, job, maps);
}

template void finish(const Wave&, const ForwardJob&, const Moments*, ForwardMap<float>*,
                     cudaStream_t);
template void finish(const Wave&, const ForwardJob&, const Moments*, ForwardMap<double>*,
                     cudaStream_t);
template void finish(const Wave&, const BackwardJob&, const GradientSums<double>*,
                     BackwardMap<float>*, cudaStream_t);
template void finish(const Wave&, const BackwardJob&, const GradientSums<double>*,
                     BackwardMap<double>*, cudaStream_t);

}  // namespace complexnorm::cuda
