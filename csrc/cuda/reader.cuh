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

// float64 is bound by its arithmetic, and the blocks of a fused launch are too small.
template <class Order>
constexpr bool kGainsByWholeRounds =
    !Order::kIsFused && std::is_same_v<typename Order::Format::Real, float>;

// A round is the kPacks packs that a thread loads together. In an aligned block, the first rounds
// are whole in every thread, and go through a loop of their own that has no masks.
//
// The constructor issues the first loads. So a pass makes its reader before it fetches or derives
// its coefficients, and the two waits overlap.
template <class Order, int kInputs, int kPacks = kPacksInFlight<typename Order::Format, kInputs>,
          bool kHasWholeRounds = kGainsByWholeRounds<Order>>
class PackReader {
  using F = typename Order::Format;

 public:
  static constexpr int kSamplesPerRound = kPacks * F::kPack;

  CN_DEVICE PackReader(const Order& order, const Operand<F>& aligned_to,
                       const Array<Operand<F>, kInputs>& inputs)
      : order_(order), aligned_to_(aligned_to), inputs_(inputs) {
    if constexpr (kHasWholeRounds) {
      bool is_aligned = aligned_to.is_aligned();
      CN_UNROLL
      for (int k = 0; k < kInputs; ++k) is_aligned &= inputs[k].is_aligned();
      whole_rounds_ = is_aligned ? order.whole_steps() / kPacks : 0;
      if (whole_rounds_ > 0) {
        load_vectors<true>();
        return;
      }
    }
    load_vectors<false>();
  }

  // Calls visit(place, samples), with samples[k] from inputs[k], and end_round() after each round.
  // Some places may be empty.
  template <class Visit, class EndRound>
  CN_DEVICE void for_each(Visit visit, EndRound end_round) {
    if constexpr (kHasWholeRounds) {
      if (whole_rounds_ > 0) {
        for (;;) {
          visit_round<true>(visit);
          end_round();
          if (--whole_rounds_ == 0) break;
          load_vectors<true>();
          // Without this, nvcc starts on the first pack between the loads, and waits there.
          __syncwarp();
        }
        if (order_.done()) return;
        load_vectors<false>();
      }
    }
    for (;;) {
      if (needs_scalars_) load_scalars();
      visit_round<false>(visit);
      end_round();
      if (order_.done()) return;
      load_vectors<false>();
    }
  }

  template <class Visit>
  CN_DEVICE void for_each(Visit visit) {
    for_each(visit, [] {});
  }

 private:
  template <bool kWhole>
  CN_DEVICE void load_vectors() {
    needs_scalars_ = false;
    CN_UNROLL
    for (int i = 0; i < kPacks; ++i) {
      if constexpr (kWhole) {
        places_[i] = order_.next_whole();
      } else {
        places_[i] = order_.next(aligned_to_);
      }
      CN_UNROLL
      for (int k = 0; k < kInputs; ++k) {
        packed_[i][k] = inputs_[k].load_vectors(places_[i]);
        if (!kWhole) needs_scalars_ |= inputs_[k].needs_scalars(places_[i]);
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

  template <bool kWhole, class Visit>
  CN_DEVICE void visit_round(Visit visit) {
    CN_UNROLL
    for (int i = 0; i < kPacks; ++i) {
      typename F::Samples samples[kInputs];
      CN_UNROLL
      for (int k = 0; k < kInputs; ++k)
        samples[k] = order_.warp_transpose(F::unpack(packed_[i][k]));
      // Made anew, so that the compiler knows which kind it is.
      const Place& p = places_[i];
      visit(
          kWhole ? whole_place<F::kPack>(p.row, p.start) : Place{p.row, p.start, p.stored, p.owned},
          samples);
    }
  }

  Order order_;
  const Operand<F> aligned_to_;
  const Array<Operand<F>, kInputs> inputs_;
  Place places_[kPacks];
  typename F::Packed packed_[kPacks][kInputs];
  unsigned whole_rounds_ = 0;
  bool needs_scalars_;
};

}  // namespace complexnorm::cuda
