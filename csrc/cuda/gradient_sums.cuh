// The reduce phase of backward: a block's sums of the gradient and of its products.
#pragma once

#include "core/finish.h"
#include "core/pointwise.h"
#include "cuda/accumulator.cuh"
#include "cuda/order.cuh"
#include "cuda/phases.h"

namespace complexnorm::cuda {

// The result is valid in the threads that report. The whole block calls it.
template <class Order>
CN_DEVICE GradientSums<double> reduce_gradient(const Order& order, const BackwardJob& job,
                                               const SavedView& saved) {
  using F = typename Order::Format;
  using Real = typename F::Real;
  // Every block derives this for itself, which saves a launch. Only the first warp has threads that
  // report. The others start loading meanwhile, but it has no registers for that beside the
  // algebra.
  const Recovery<Real>& to_forward =
      make_per_slot(order, [&] { return cast<Real>(recovery<Real>(job, order.cell())); });
  const Operand<F> g = order.operand(job.grad_output);
  PackReader<Order, 2> reader(order, g, {{g, order.operand(saved.view)}});
  __syncthreads();

  __shared__ GradientSums<double> per_thread[kThreads];
  const GradientSums<double> own = sum_packs<Real>(
      reader, per_thread[threadIdx.x], [&](auto& sums, const Place& place, const auto& samples) {
        dispatch(saved.kind, [&](auto kind) {
          CN_UNROLL
          for (int i = 0; i < F::kPack; ++i) {
            if (!contains(place.owned, i)) continue;
            spare_registers<F>();
            accumulate<decltype(kind)::value>(sums, to_forward, F::decode(samples[0][i]),
                                              F::decode(samples[1][i]));
          }
        });
      });
  return merge_across_block(own, order.width(), per_thread);
}

}  // namespace complexnorm::cuda
