// Feeds a thread its packs, and keeps several loads in flight.
#pragma once

#include <type_traits>

#include "cuda/operand.cuh"

namespace complexnorm::cuda {

// Packs of each input that a thread loads before it waits for the first. Four vectors make 64 KiB
// on a multiprocessor, over twice what covers the latency of HBM3. A second pack of eight samples,
// or one beside backward's float64 coefficients, would spill registers; that leaves two or more.
template <class F, int kInputs>
constexpr int kPacksInFlight =
    F::kPack == 8 || (kInputs == 2 && std::is_same_v<typename F::Real, double>)
        ? 1
        : 4 / (kInputs * F::kVectors);

// The constructor issues the first loads. So a pass makes its reader before it fetches or derives
// its coefficients, and the two waits overlap.
template <class Order, int kInputs, int kPacks = kPacksInFlight<typename Order::Format, kInputs>>
class PackReader {
  using F = typename Order::Format;

 public:
  CN_DEVICE PackReader(const Order& order, const Operand<F>& aligned_to,
                       const Array<Operand<F>, kInputs>& inputs)
      : order_(order), aligned_to_(aligned_to), inputs_(inputs) {
    load_vectors();
  }

  // Calls visit(place, samples), with samples[k] from inputs[k]. Some places may be empty.
  template <class Visit>
  CN_DEVICE void for_each(Visit visit) {
    for (;;) {
      if (needs_scalars_) load_scalars();
      CN_UNROLL
      for (int i = 0; i < kPacks; ++i) {
        typename F::Samples samples[kInputs];
        CN_UNROLL
        for (int k = 0; k < kInputs; ++k)
          samples[k] = order_.warp_transpose(F::unpack(packed_[i][k]));
        visit(places_[i], samples);
      }
      if (order_.done()) return;
      load_vectors();
    }
  }

 private:
  CN_DEVICE void load_vectors() {
    needs_scalars_ = false;
    CN_UNROLL
    for (int i = 0; i < kPacks; ++i) {
      places_[i] = order_.next(aligned_to_);
      CN_UNROLL
      for (int k = 0; k < kInputs; ++k) {
        packed_[i][k] = inputs_[k].load_vectors(places_[i]);
        needs_scalars_ |= inputs_[k].needs_scalars(places_[i]);
      }
    }
  }

  // Scalars go into the registers that a vector would have, and a warp can write those only after
  // all of its earlier loads have arrived. So they come last, when every vector is under way.
  CN_DEVICE void load_scalars() {
    CN_UNROLL
    for (int i = 0; i < kPacks; ++i) {
      CN_UNROLL
      for (int k = 0; k < kInputs; ++k) inputs_[k].load_scalars(places_[i], packed_[i][k]);
    }
  }

  Order order_;
  const Operand<F> aligned_to_;
  const Array<Operand<F>, kInputs> inputs_;
  Place places_[kPacks];
  typename F::Packed packed_[kPacks][kInputs];
  bool needs_scalars_;
};

}  // namespace complexnorm::cuda
