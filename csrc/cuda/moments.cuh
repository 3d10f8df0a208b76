// The reduce phase of forward: a block's mean and M2, summed around a pivot.
#pragma once

#include "core/moments.h"
#include "cuda/accumulator.cuh"
#include "cuda/order.cuh"

namespace complexnorm::cuda {

// A block shares its pivot, so its threads' sums simply add.
struct CountedSums {
  double count;
  OffsetSums<double> offsets;
};

CN_DEVICE CountedSums merge(const CountedSums& a, const CountedSums& b) {
  return {a.count + b.count, merge(a.offsets, b.offsets)};
}

struct SummedBlock {
  OffsetSums<double> offsets;
  Moments moments;
};

template <class F, class T>
CN_DEVICE void add_offsets(OffsetSums<T>& sums, const Place& place,
                           const typename F::Samples& samples, const Vec2<T>& pivot) {
  CN_UNROLL
  for (int i = 0; i < F::kPack; ++i) {
    if (contains(place.owned, i)) accumulate(sums, cast<T>(F::decode(samples[i])) - pivot);
  }
}

// One pass over the block, with the arithmetic on samples in T. Valid in the threads that report.
template <class T, class Order>
CN_DEVICE SummedBlock sum_offsets(const Order& order, const Operand<typename Order::Format>& x,
                                  CountedSums (&per_thread)[kThreads]) {
  using F = typename Order::Format;
  // The second pass over 16-bit data is rare, and would spill with as many loads as the first.
  constexpr bool kIsSecondPass = sizeof(typename F::Stored) == 2 && std::is_same_v<T, double>;
  std::conditional_t<kIsSecondPass, PackReader<Order, 1, 1, false>, PackReader<Order, 1>> reader(
      order, x, {{x}});
  // No load moves across this. Otherwise nvcc may wait for the pivot between the reader's loads.
  __syncwarp();
  const Vec2<T> pivot = cast<T>(x.sample_of_first_row(order.pivot()));
  unsigned count = 0;  // enough for a block of 2^40 samples
  const OffsetSums<double> offsets =
      sum_packs<T>(reader, per_thread[threadIdx.x].offsets,
                   [&](auto& sums, const Place& place, const auto& samples) {
                     count += __popc(place.owned);
                     add_offsets<F>(sums, place, samples[0], pivot);
                   });
  const CountedSums total = merge_across_block({double(count), offsets}, order.width(), per_thread);
  // The last block of a channel may hold nothing but a plane's spare pack.
  if (!order.reports() || total.count == 0) return {};
  return {total.offsets, to_moments(total.offsets, cast<double>(pivot), total.count)};
}

struct Attempt {
  Moments moments;
  bool is_accurate;
};

// The result is valid in the threads that report. The whole block calls it.
template <class Order>
CN_DEVICE Moments reduce_moments(const Order& order, const View& input) {
  __shared__ CountedSums per_thread[kThreads];
  const auto x = order.operand(input);
  if constexpr (sizeof(typename Order::Format::Stored) > 2) {
    return sum_offsets<double>(order, x, per_thread).moments;
  } else {
    const SummedBlock quick = sum_offsets<float>(order, x, per_thread);
    // In shared memory, so that it takes no registers from the second pass.
    const Attempt& first = make_per_slot(order, [&] {
      return Attempt{quick.moments, is_accurate_in_float32(quick.offsets, quick.moments)};
    });
    if (!__syncthreads_or(order.reports() && !first.is_accurate)) return first.moments;
    const SummedBlock exact = sum_offsets<double>(order, x, per_thread);
    // A column that has passed keeps its result. Its bits would otherwise depend on its neighbours,
    // which differ with the scratch limit.
    if (first.is_accurate) return first.moments;
    return exact.moments;
  }
}

}  // namespace complexnorm::cuda
