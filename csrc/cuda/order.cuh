// What the four passes over memory have in common, whichever order they walk in.
//
// An Order, Planes or Columns, gives each thread packs of a single channel:
//   channel()               the thread's channel
//   width()                 threads whose indices are equal modulo this share a partial sum
//   reports(), sum_index()  whether the thread stores that sum, and where
//   pivot()                 a sample of the block's first row, the same for all that share a sum
//   operand(view)           the block's window on a tensor
//   next(operand), done()   the thread's packs, on that operand's vector boundaries; then empty
//   warp_transpose(samples)          from those that a thread loads to those that it works on, and
//   back
#pragma once

#include <type_traits>

#include "cuda/columns.cuh"
#include "cuda/operand.cuh"
#include "cuda/planes.cuh"

namespace complexnorm::cuda {

// Packs of each input that a thread loads before it waits for the first. Four vectors make 64 KiB
// on a multiprocessor, over twice what covers the latency of HBM3. A second pack of eight samples,
// or one beside backward's float64 coefficients, would spill registers; that leaves two or more.
template <class F, int kInputs>
constexpr int kPacksInFlight =
    F::kPack == 8 || (kInputs == 2 && std::is_same_v<typename F::Real, double>)
        ? 1
        : 4 / (kInputs * F::kVectors);

// Calls visit(place, samples), with samples[k] from inputs[k].
template <class Order, class F, int kInputs, class Visit>
CN_DEVICE void for_each_pack(Order& order, const Operand<F>& aligned_to,
                             const Operand<F> (&inputs)[kInputs], Visit visit) {
  constexpr int kPacks = kPacksInFlight<F, kInputs>;
  while (!order.done()) {
    Place places[kPacks];
    typename F::Packed packed[kPacks][kInputs];
    CN_UNROLL
    for (int i = 0; i < kPacks; ++i) {
      places[i] = order.next(aligned_to);
      CN_UNROLL
      for (int k = 0; k < kInputs; ++k) packed[i][k] = inputs[k].load(places[i]);
    }
    CN_UNROLL
    for (int i = 0; i < kPacks; ++i) {
      typename F::Samples samples[kInputs];
      CN_UNROLL
      for (int k = 0; k < kInputs; ++k) samples[k] = order.warp_transpose(F::unpack(packed[i][k]));
      visit(places[i], samples);
    }
  }
}

// Keeps make(channel) in shared memory for each channel of the block, and returns the thread's.
// The whole block calls it, once.
template <class Order, class Make>
CN_DEVICE const auto& share_per_channel(const Order& order, Make make) {
  __shared__ decltype(make(0)) values[kWarpSize];
  if (int(threadIdx.x) < order.width()) values[threadIdx.x] = make(order.channel());
  __syncthreads();
  return values[threadIdx.x % order.width()];
}

// Stops the compiler from holding what is in shared memory in registers across this point. With
// the wide packs of 16-bit data or the wide coefficients of float64, it would spill to do so.
template <class F>
CN_DEVICE void spare_registers() {
  if constexpr (sizeof(typename F::Stored) != sizeof(float)) asm volatile("" ::: "memory");
}

template <class T>
struct Tag {
  using Type = T;
};

// Calls visit(Tag<Order>) for the tiling's order and format. Real must suit its dtype.
template <class Real, class Visit>
void with_order(const Tiling& tiling, Visit visit) {
  const auto with_format = [&](auto format) {
    using F = decltype(format);
    tiling.by_columns ? visit(Tag<Columns<F>>{}) : visit(Tag<Planes<F>>{});
  };
  const auto with_stored = [&](auto stored) {
    using Stored = decltype(stored);
    tiling.geometry.interleaved ? with_format(Format<Stored, true>{})
                                : with_format(Format<Stored, false>{});
  };
  if constexpr (std::is_same_v<Real, double>) {
    with_stored(double{});
  } else {
    switch (tiling.geometry.dtype) {
      case DType::kFloat16: return with_stored(Float16{});
      case DType::kBFloat16: return with_stored(BFloat16{});
      default: return with_stored(float{});
    }
  }
}

}  // namespace complexnorm::cuda
