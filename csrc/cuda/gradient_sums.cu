// The reduce phase of backward as a launch of its own: a partial sum for each block and channel.
#include "cuda/gradient_sums.cuh"
#include "cuda/phases.h"

namespace complexnorm::cuda {

template <class Order>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    gradient_sums_kernel(const Wave wave, const BackwardJob job, const SavedView saved,
                         GradientSums<double>* sums) {
  const Order order(wave, blockIdx.x);
  // In shared memory, as columns of float64 leave no register for it.
  const int64_t& index = make_per_slot(order, [&] { return order.sum_index(); });
  const GradientSums<double> total = reduce_gradient(order, job, saved);
  if (order.reports()) sums[index] = total;
}

template <class Real>
void reduce(const Wave& wave, const BackwardJob& job, GradientSums<double>* sums,
            cudaStream_t stream) {
  with_order<Real>(wave.tiling, [&](auto order) {
    launch(gradient_sums_kernel<typename decltype(order)::Type>, wave.blocks, stream, wave, job,
           SavedView(job, job.read_by_reduce()), sums);
  });
}

template void reduce<float>(const Wave&, const BackwardJob&, GradientSums<double>*, cudaStream_t);
template void reduce<double>(const Wave&, const BackwardJob&, GradientSums<double>*, cudaStream_t);

}  // namespace complexnorm::cuda
