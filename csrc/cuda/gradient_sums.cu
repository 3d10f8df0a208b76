// The reduce phase of backward: each block's sums of the gradient and of its products.
#include "core/finish.h"
#include "core/pointwise.h"
#include "cuda/order.cuh"
#include "cuda/phases.h"

namespace complexnorm::cuda {

// Threads sum in Real, and flush to float64 before rounding errors pile up. So float64, which most
// cards run at 1/64 of the speed, is needed only once in kTermsPerFlush samples.
template <class Order>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    gradient_sums_kernel(const Wave wave, const BackwardJob job, const Saved reads,
                         GradientSums<double>* sums) {
  using F = typename Order::Format;
  using Real = typename F::Real;
  static_assert(kTermsPerFlush % F::kPack == 0);
  Order order(wave, blockIdx.x);
  // Every block derives this for itself, which saves a launch.
  const Recovery<Real>& to_forward = share_per_channel(
      order, [&](int64_t c) { return cast<Real>(recovery<Real>(job, OneChannel{c})); });

  __shared__ GradientSums<double> cells[kThreads];
  GradientSums<double>& flushed = cells[threadIdx.x] = {};
  GradientSums<Real> recent{};
  int terms = 0;
  const auto flush = [&] {
    flushed =
        merge(flushed, {cast<double>(recent.gradient), cast<double>(recent.product), recent.slope});
    recent = {};
    terms = 0;
  };

  const Operand<F> g = order.operand(job.grad_output);
  for_each_pack(order, g, {g, order.operand(job.saved)},
                [&](const Place& place, const auto& samples) {
                  dispatch(reads, [&](auto saved) {
                    CN_UNROLL
                    for (int i = 0; i < F::kPack; ++i) {
                      if (!contains(place.owned, i)) continue;
                      spare_registers<F>();
                      accumulate<decltype(saved)::value>(
                          recent, to_forward, F::decode(samples[0][i]), F::decode(samples[1][i]));
                    }
                  });
                  if (std::is_same_v<Real, float> && (terms += F::kPack) == kTermsPerFlush) flush();
                });
  flush();
  const GradientSums<double> total = merge_across_block(flushed, order.width(), cells);
  if (order.reports()) sums[order.sum_index()] = total;
}

template <class Real>
void reduce(const Wave& wave, const BackwardJob& job, GradientSums<double>* sums,
            cudaStream_t stream) {
  const Saved reads = job.read_by_reduce();
  BackwardJob trimmed = job;
  if (reads == Saved::kNothing) trimmed.saved = {};
  with_order<Real>(wave.tiling, [&](auto order) {
    launch(gradient_sums_kernel<typename decltype(order)::Type>, wave.blocks, stream, wave, trimmed,
           reads, sums);
  });
}

template void reduce<float>(const Wave&, const BackwardJob&, GradientSums<double>*, cudaStream_t);
template void reduce<double>(const Wave&, const BackwardJob&, GradientSums<double>*, cudaStream_t);

}  // namespace complexnorm::cuda
