// What the passes over memory have in common, whichever order they walk in.
//
// An Order, Planes or Columns, gives each thread packs of a single cell:
//   cell(), place()         the thread's cell, and its index in the wave
//   first_channel()         the lowest channel that any thread of the block has
//   width()                 threads whose indices are equal modulo this share a partial sum
//   reports(), sum_index()  whether the thread stores that sum, and where
//   slot()                  which of the block's sums it is: a number below width()
//   sample(operand, at)     the cell's sample that lies at/256 of the way through the block
//   operand(view)           the block's window on a tensor
//   next(operand), done()   the thread's packs, on that operand's vector boundaries; then empty
//   whole_steps()           how many of those are whole in every thread, if the tensors are aligned
//   next_whole()            the next one, while that lasts
//   row_of(place, i)        the row that sample i is from, counted from the block's first_row()
//   rows(), slice(first, n) how many it has, and the same order on n of them
//   warp_transpose(pack)    from the samples that a thread loads to those that it works on, or back
#pragma once

#include <type_traits>

#include "cuda/columns.cuh"
#include "cuda/operand.cuh"
#include "cuda/planes.cuh"
#include "cuda/reader.cuh"

namespace complexnorm::cuda {

// An Order in a launch that runs all three phases.
template <class Order>
struct Fused : Order {
  static constexpr bool kIsFused = true;
  using Order::Order;
};

// Calls make() in each thread that reports, and keeps the results in shared memory. Returns
// the one for the thread's slot, which may be read after the block's next barrier.
template <class Order, class Make>
CN_DEVICE const auto& make_per_slot(const Order& order, Make make) {
  __shared__ decltype(make()) values[kWarpSize];
  if (order.reports()) values[order.slot()] = make();
  return values[order.slot()];
}

// The same with that barrier. The whole block calls it, once.
template <class Order, class Make>
CN_DEVICE const auto& share_per_slot(const Order& order, Make make) {
  const auto& value = make_per_slot(order, make);
  __syncthreads();
  return value;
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

// Calls visit(Format) for the geometry's format. Real must suit its dtype.
template <class Real, class Visit>
void with_format(const Geometry& geometry, Visit visit) {
  const auto with_stored = [&](auto stored) {
    using Stored = decltype(stored);
    geometry.interleaved ? visit(Format<Stored, true>{}) : visit(Format<Stored, false>{});
  };
  if constexpr (std::is_same_v<Real, float>) {
    if (geometry.dtype == DType::kFloat16) return with_stored(Float16{});
    if (geometry.dtype == DType::kBFloat16) return with_stored(BFloat16{});
  }
  with_stored(Real{});
}

// Calls visit(Tag<Order>) for the tiling's order and format.
template <class Real, class Visit>
void with_order(const Tiling& tiling, Visit visit) {
  with_format<Real>(tiling.geometry, [&](auto format) {
    using F = decltype(format);
    tiling.by_columns ? visit(Tag<Columns<F>>{}) : visit(Tag<Planes<F>>{});
  });
}

}  // namespace complexnorm::cuda
