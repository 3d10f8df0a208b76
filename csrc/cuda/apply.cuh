// The apply phase of both directions: a channel's map, evaluated on each of a block's samples.
//
// get_map() returns the map of the thread's channel. The whole block calls it once, while its first
// loads are in flight.
#pragma once

#include "core/pointwise.h"
#include "cuda/order.cuh"
#include "cuda/phases.h"

namespace complexnorm::cuda {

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
template <class Order, class GetMap>
CN_DEVICE void apply_forward(const Order& order, const View& input, const View& output,
                             GetMap get_map) {
  using F = typename Order::Format;
  const Operand<F> y = order.operand(output);
  PackReader<Order, 1> reader(order, y, {{order.operand(input)}});
  const auto& map = get_map();
  reader.for_each([&](const Place& place, const auto& samples) {
    // Without an activation the slope is 1.
    const auto results =
        encode_each<F>([&](int i) { return forward_sample<true>(map, F::decode(samples[0][i])); });
    y.store(place, F::pack(order.warp_transpose(results)));
  });
}

template <class Order, class GetMap>
CN_DEVICE void apply_backward(const Order& order, const View& grad_output, const SavedView& saved,
                              const View& grad_input, GetMap get_map) {
  using F = typename Order::Format;
  const Operand<F> dx = order.operand(grad_input);
  PackReader<Order, 2> reader(order, dx, {{order.operand(grad_output), order.operand(saved.view)}});
  const auto& map = get_map();
  reader.for_each([&](const Place& place, const auto& samples) {
    const auto results = dispatch(saved.kind, [&](auto kind) {
      return encode_each<F>([&](int i) {
        return backward_sample<decltype(kind)::value>(map, F::decode(samples[0][i]),
                                                      F::decode(samples[1][i]));
      });
    });
    dx.store(place, F::pack(order.warp_transpose(results)));
  });
}

}  // namespace complexnorm::cuda
