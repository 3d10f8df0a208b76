// The reduce phase of forward: each block's mean and scatter, summed in float64 around a pivot.
#include "core/moments.h"
#include "cuda/order.cuh"
#include "cuda/phases.h"

namespace complexnorm::cuda {

// A block shares its pivot, so its threads' sums simply add.
struct CountedSums {
  double count;
  OffsetSums<double> offsets;
};

CN_DEVICE CountedSums merge(const CountedSums& a, const CountedSums& b) {
  return {a.count + b.count,
          {a.offsets.first + b.offsets.first, a.offsets.second + b.offsets.second}};
}

template <class Order>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    moments_kernel(const Wave wave, const View input, Moments* sums) {
  using F = typename Order::Format;
  Order order(wave, blockIdx.x);
  const Operand<F> x = order.operand(input);
  const Vec2<double> pivot = cast<double>(x.sample_of_first_row(order.pivot()));
  OffsetSums<double> offsets{};
  int64_t count = 0;
  for_each_pack(order, x, {x}, [&](const Place& place, const auto& samples) {
    count += __popc(place.owned);
    CN_UNROLL
    for (int i = 0; i < F::kPack; ++i) {
      if (contains(place.owned, i))
        accumulate(offsets, cast<double>(F::decode(samples[0][i])) - pivot);
    }
  });
  __shared__ CountedSums cells[kThreads];
  const CountedSums total = merge_across_block({double(count), offsets}, order.width(), cells);
  if (!order.reports()) return;
  // The last block of a channel may hold nothing but a plane's spare pack.
  sums[order.sum_index()] =
      total.count > 0 ? to_moments(total.offsets, pivot, total.count) : Moments{};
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
