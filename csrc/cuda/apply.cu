// The apply phase of both directions as a launch of its own, with the maps that finish has stored.
#include "cuda/apply.cuh"
#include "cuda/phases.h"
#include "cuda/shared_slope.cuh"

namespace complexnorm::cuda {

// Backwards, to start with what the reduction read last and the L2 cache is most likely to hold.
CN_DEVICE unsigned reversed_block(const Wave& wave) { return wave.blocks - 1 - blockIdx.x; }

// The map of the thread's cell. A block's only cell can live in the warps' uniform registers,
// but in float64 it would spill from them.
template <class Order, class Map>
CN_DEVICE decltype(auto) fetch(const Order& order, const Map* maps) {
  const auto read = [&] { return maps[order.place()]; };
  if constexpr (Order::kOneChannel && std::is_same_v<typename Order::Format::Real, float>) {
    return read();
  } else {
    return share_per_slot(order, read);
  }
}

template <class Order>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    forward_kernel(const Wave wave, const View input, const View output,
                   const ForwardMap<typename Order::Format::Real>* maps) {
  const Order order(wave, reversed_block(wave));
  apply_forward(order, input, output, [&]() -> decltype(auto) { return fetch(order, maps); });
}

// A block beyond the wave's adds up the gradient of a shared slope, which saves a launch.
template <class Order>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    backward_kernel(const Wave wave, const View grad_output, const SavedView saved,
                    const View grad_input, const BackwardMap<typename Order::Format::Real>* maps,
                    const SharedSlopeGradient shared_slope) {
  if (blockIdx.x == wave.blocks) return add_up(shared_slope, wave.tiling.geometry.channels);
  const Order order(wave, reversed_block(wave));
  apply_backward(order, grad_output, saved, grad_input,
                 [&]() -> decltype(auto) { return fetch(order, maps); });
}

template <class Real>
void apply(const Wave& wave, const ForwardJob& job, const ForwardMap<Real>* maps,
           cudaStream_t stream) {
  with_order<Real>(wave.tiling, [&](auto order) {
    launch(forward_kernel<typename decltype(order)::Type>, wave.blocks, stream, wave, job.input,
           job.output, maps);
  });
}

template <class Real>
void apply(const Wave& wave, const BackwardJob& job, const BackwardMap<Real>* maps,
           cudaStream_t stream) {
  const int64_t blocks = wave.blocks + (job.shared_slope && wave.is_last());
  with_order<Real>(wave.tiling, [&](auto order) {
    launch(backward_kernel<typename decltype(order)::Type>, blocks, stream, wave, job.grad_output,
           SavedView(job, job.read_by_apply()), job.grad_input, maps, job.shared_slope);
  });
}

template void apply(const Wave&, const ForwardJob&, const ForwardMap<float>*, cudaStream_t);
template void apply(const Wave&, const ForwardJob&, const ForwardMap<double>*, cudaStream_t);
template void apply(const Wave&, const BackwardJob&, const BackwardMap<float>*, cudaStream_t);
template void apply(const Wave&, const BackwardJob&, const BackwardMap<double>*, cudaStream_t);

}  // namespace complexnorm::cuda
