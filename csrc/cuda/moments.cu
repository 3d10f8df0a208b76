// The reduce phase of forward as a launch of its own: a partial sum for each block and channel.
#include "cuda/moments.cuh"
#include "cuda/phases.h"

namespace complexnorm::cuda {

template <class Order>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    moments_kernel(const Wave wave, const View input, Moments* sums) {
  const Order order(wave, blockIdx.x);
  // In shared memory, as two passes over columns leave no register for it.
  const int64_t& index = make_per_slot(order, [&] { return order.sum_index(); });
  const Moments total = reduce_moments(order, input);
  if (order.reports()) sums[index] = total;
}

template <class Real>
void reduce(const Wave& wave, const View& input, Moments* sums, cudaStream_t stream) {
  with_order<Real>(wave.tiling, [&](auto order) {
    launch(moments_kernel<typename decltype(order)::Type>, wave.blocks, stream, wave, input, sums);
  });
}

template void reduce<float>(const Wave&, const View&, Moments*, cudaStream_t);
template void reduce<double>(const Wave&, const View&, Moments*, cudaStream_t);

}  // namespace complexnorm::cuda
