// All three phases of backward in one launch, for blocks that hold whole channels.
#include "core/finish.h"
#include "cuda/apply.cuh"
#include "cuda/gradient_sums.cuh"
#include "cuda/phases.h"

namespace complexnorm::cuda {

template <class Order>
__global__ void __launch_bounds__(kThreads, kResidentBlocksWithAlgebra)
    fused_backward_kernel(const Wave wave, const BackwardJob job, const SavedView for_reduce,
                          const SavedView for_apply) {
  using Real = typename Order::Format::Real;
  const Fused<Order> order(wave, blockIdx.x);
  // In shared memory, as the algebra leaves no register for it.
  const Cell<OneChannel>& cell = make_per_slot(order, [&] { return order.cell(); });
  const auto total =
      job.reduces() ? reduce_gradient(order, job, for_reduce) : GradientSums<double>{};
  apply_backward(order, job.grad_output, for_apply, job.grad_input, [&]() -> const auto& {
    return share_per_slot(order, [&] {
      const BackwardFinish<Real, OneChannel> finish(job, cell);
      return cast<Real>(finish.map(finish.share(total)));
    });
  });
}

template <class Real>
void run_fused(const Wave& wave, const BackwardJob& job, cudaStream_t stream) {
  with_order<Real>(wave.tiling, [&](auto order) {
    launch(fused_backward_kernel<typename decltype(order)::Type>, wave.blocks, stream, wave, job,
           SavedView(job, job.read_by_reduce()), SavedView(job, job.read_by_apply()));
  });
}

template void run_fused<float>(const Wave&, const BackwardJob&, cudaStream_t);
template void run_fused<double>(const Wave&, const BackwardJob&, cudaStream_t);

}  // namespace complexnorm::cuda
