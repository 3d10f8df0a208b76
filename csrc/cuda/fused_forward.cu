// All three phases of forward in one launch, for blocks that hold whole channels.
#include "core/finish.h"
#include "cuda/apply.cuh"
#include "cuda/moments.cuh"
#include "cuda/phases.h"

namespace complexnorm::cuda {

template <class Order>
__global__ void __launch_bounds__(kThreads, kResidentBlocksWithAlgebra)
    fused_forward_kernel(const Wave wave, const ForwardJob job) {
  using Real = typename Order::Format::Real;
  const Fused<Order> order(wave, blockIdx.x);
  const Moments total = job.reduces() ? reduce_moments(order, job.input) : Moments{};
  apply_forward(order, job.input, job.output, [&]() -> const auto& {
    return share_per_slot(
        order, [&] { return cast<Real>(finish_forward<Real>(job, order.cell(), total)); });
  });
}

template <class Real>
void run_fused(const Wave& wave, const ForwardJob& job, cudaStream_t stream) {
  with_order<Real>(wave.tiling, [&](auto order) {
    launch(fused_forward_kernel<typename decltype(order)::Type>, wave.blocks, stream, wave, job);
  });
}

template void run_fused<float>(const Wave&, const ForwardJob&, cudaStream_t);
template void run_fused<double>(const Wave&, const ForwardJob&, cudaStream_t);

}  // namespace complexnorm::cuda
