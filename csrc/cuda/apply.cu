// The apply phase of both directions: a channel's map, evaluated on each of its samples.
#include "core/pointwise.h"
#include "cuda/order.cuh"
#include "cuda/phases.h"

namespace complexnorm::cuda {

// Backwards, to start with what the reduction read last and the L2 cache is most likely to hold.
CN_DEVICE unsigned reversed_block(const Wave& wave) { return wave.blocks - 1 - blockIdx.x; }

// The map of the thread's channel. A block's only channel can live in the warps' uniform registers,
// but in float64 it would spill from them.
template <class Order, class Map>
CN_DEVICE decltype(auto) fetch(const Order& order, const Wave& wave, const Map* maps) {
  const auto read = [&](int64_t c) { return maps[c - wave.first]; };
  if constexpr (Order::kOneChannel && std::is_same_v<typename Order::Format::Real, float>) {
    return read(order.channel());
  } else {
    return share_per_channel(order, read);
  }
}

// The pack whose sample i is result(i).
template <class F, class Result>
CN_DEVICE typename F::Samples encode_each(Result result) {
  typename F::Samples samples;
  CN_UNROLL
  for (int i = 0; i < F::kPack; ++i) {
    spare_registers<F>();
    samples[i] = F::encode(result(i));
  }
  return samples;
}

// A thread stores exactly where it has loaded, so `output` may be `input`.
template <class Order>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    forward_kernel(const Wave wave, const View input, const View output,
                   const ForwardMap<typename Order::Format::Real>* maps) {
  using F = typename Order::Format;
  Order order(wave, reversed_block(wave));
  const auto& map = fetch(order, wave, maps);
  const Operand<F> x = order.operand(input), y = order.operand(output);
  for_each_pack(order, y, {x}, [&](const Place& place, const auto& samples) {
    // Without an activation the slope is 1.
    const auto results =
        encode_each<F>([&](int i) { return forward_sample<true>(map, F::decode(samples[0][i])); });
    y.store(place, F::pack(order.warp_transpose(results)));
  });
}

template <class Order>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    backward_kernel(const Wave wave, const View grad_output, const View saved,
                    const View grad_input, const Saved reads,
                    const BackwardMap<typename Order::Format::Real>* maps) {
  using F = typename Order::Format;
  Order order(wave, reversed_block(wave));
  const auto& map = fetch(order, wave, maps);
  const Operand<F> g = order.operand(grad_output), dx = order.operand(grad_input);
  for_each_pack(order, dx, {g, order.operand(saved)}, [&](const Place& place, const auto& samples) {
    const auto results = dispatch(reads, [&](auto kind) {
      return encode_each<F>([&](int i) {
        return backward_sample<decltype(kind)::value>(map, F::decode(samples[0][i]),
                                                      F::decode(samples[1][i]));
      });
    });
    dx.store(place, F::pack(order.warp_transpose(results)));
  });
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
  const Saved reads = job.read_by_apply();
  const View saved = reads == Saved::kNothing ? View{} : job.saved;
  with_order<Real>(wave.tiling, [&](auto order) {
    launch(backward_kernel<typename decltype(order)::Type>, wave.blocks, stream, wave,
           job.grad_output, saved, job.grad_input, reads, maps);
  });
}

template void apply(const Wave&, const ForwardJob&, const ForwardMap<float>*, cudaStream_t);
template void apply(const Wave&, const ForwardJob&, const ForwardMap<double>*, cudaStream_t);
template void apply(const Wave&, const BackwardJob&, const BackwardMap<float>*, cudaStream_t);
template void apply(const Wave&, const BackwardJob&, const BackwardMap<double>*, cudaStream_t);

}  // namespace complexnorm::cuda
