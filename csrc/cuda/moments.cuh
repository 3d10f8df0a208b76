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

struct SampleSum {
  Vec2<float> value;
};

CN_DEVICE SampleSum merge(const SampleSum& a, const SampleSum& b) { return {a.value + b.value}; }

// The mean of sixteen samples, so that taking out the block's mean cancels little. With eight, one
// block of 32 columns in ten is summed again at a correlation of 0.6. As an offset from the first,
// it is exact in a constant channel. Their distance is no round share of the block, or all would
// lie on the edge of an image. The result is valid in the threads that report.
template <class Order>
CN_DEVICE Vec2<float> central_pivot(const Order& order, const Operand<typename Order::Format>& x) {
  Vec2<float> first{};
  SampleSum sum{};
  if (const int i = threadIdx.x >> __popc(order.width() - 1); i < 8) {
    first = order.sample(x, 0);
    sum.value = (order.sample(x, 17 * i) - first) + (order.sample(x, 17 * (i + 8)) - first);
  }
  __shared__ SampleSum per_thread[kThreads];
  return first + 0.0625f * merge_across_block(sum, order.width(), per_thread).value;
}

// One pass over the block, with the arithmetic on samples in T. Valid in the threads that report.
template <class T, class Order>
CN_DEVICE SummedBlock sum_offsets(const Order& order, const Operand<typename Order::Format>& x,
                                  CountedSums (&per_thread)[kThreads]) {
  using F = typename Order::Format;
  // A second pass is rare, and would spill with as many loads of 16-bit data as the first.
  constexpr bool kIsSecondPass = !std::is_same_v<T, typename F::Real>;
  constexpr int kPacks = kIsSecondPass && F::kIs16Bit ? 1 : kPacksInFlight<F, 1>;
  PackReader<Order, 1, kPacks, !kIsSecondPass && kGainsByWholeRounds<Order>> reader(order, x,
                                                                                    {{x}});
  // No load moves across this. Otherwise nvcc may wait for the pivot between the reader's loads.
  __syncwarp();
  Vec2<T> own;
  if constexpr (std::is_same_v<T, float>) {
    own = central_pivot(order, x);
  } else {
    own = order.reports() ? cast<T>(order.sample(x, 0)) : Vec2<T>{};
  }
  const Vec2<T>& pivot = share_per_slot(order, [&] { return own; });
  unsigned count = 0;  // enough for a block of 2^40 samples
  const OffsetSums<double> offsets =
      sum_packs<T>(reader, per_thread[threadIdx.x].offsets,
                   [&](auto& sums, const Place& place, const auto& samples) {
                     spare_registers<F>();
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
  using F = typename Order::Format;
  __shared__ CountedSums per_thread[kThreads];
  const auto x = order.operand(input);
  if constexpr (std::is_same_v<typename F::Real, double>) {
    return sum_offsets<double>(order, x, per_thread).moments;
  } else {
    const SummedBlock quick = sum_offsets<float>(order, x, per_thread);
    // In shared memory, so that it takes no registers from the second pass.
    const Attempt& first = make_per_slot(order, [&] {
      return Attempt{quick.moments,
                     is_accurate_in_float32(quick.offsets, quick.moments, F::kIs16Bit)};
    });
    if (!__syncthreads_or(order.reports() && !first.is_accurate)) return first.moments;
    // The operand is made anew, as keeping it through the first pass would spill.
    const SummedBlock exact = sum_offsets<double>(order, order.operand(input), per_thread);
    // A column that has passed keeps its result. Its bits would otherwise depend on its neighbours,
    // which differ with the scratch limit.
    if (first.is_accurate) return first.moments;
    return exact.moments;
  }
}

}  // namespace complexnorm::cuda
