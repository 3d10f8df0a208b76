// One block's part of the rows, which row_tiling.h shows. As in planes order, packs are laid on the
// vector boundaries of memory.
#pragma once

#include <cstdint>

#include "core/rows.h"
#include "cuda/order.cuh"
#include "cuda/parameter_table.cuh"
#include "cuda/row_tiling.h"

namespace complexnorm::cuda {

// Where a thread's packs lie.
template <class F>
struct RowPacks {
  static constexpr int kCount = held_samples(sizeof(typename F::Stored)) / F::kPack;

  CN_DEVICE Place operator[](int i) const {
    const Mask mask = masks >> i * F::kPack & ((1u << F::kPack) - 1);
    return {0, first + i * stride, mask, mask};
  }

  // The same packs, as far as the compiler does not know. It would otherwise keep each one's place
  // and addresses from one phase to the next, and spill.
  CN_DEVICE RowPacks anew() const {
    return {int(exchange(unsigned(first), 0)), stride, exchange(masks, 0)};
  }

  int first, stride;
  Mask masks;
};

// A thread's samples of each input, from the loads that the constructor issues until the last
// phase. The whole block calls each member.
template <class F, int kInputs>
class HeldPacks {
 public:
  CN_DEVICE HeldPacks(const RowPacks<F>& places, const Array<Operand<F>, kInputs>& inputs)
      : places_(places), inputs_(inputs) {
    for_each_load(places_, [&](const Operand<F>& input, const Place& place, auto& packed) {
      packed = input.load_vectors(place);
      needs_scalars_ |= input.needs_scalars(place);
    });
  }

  // As in PackReader, these come when every vector is under way.
  CN_DEVICE void load_scalars() {
    const RowPacks<F> places = places_.anew();
    if (!needs_scalars_) return;
    for_each_load(places, [](const Operand<F>& input, const Place& place, auto& packed) {
      input.load_scalars(place, packed);
    });
  }

  // Calls visit(place, samples) on each pack that is not empty, with samples[k] from inputs[k].
  template <class Visit>
  CN_DEVICE void for_each(Visit visit) const {
    const RowPacks<F> places = places_.anew();
    CN_UNROLL
    for (int i = 0; i < RowPacks<F>::kCount; ++i) {
      typename F::Samples samples[kInputs];
      CN_UNROLL
      for (int k = 0; k < kInputs; ++k) samples[k] = F::unpack(packed_[i][k]);
      if (places[i].stored) visit(places[i], samples);
    }
  }

 private:
  template <class Load>
  CN_DEVICE void for_each_load(const RowPacks<F>& places, Load load) {
    CN_UNROLL
    for (int i = 0; i < RowPacks<F>::kCount; ++i) {
      CN_UNROLL
      for (int k = 0; k < kInputs; ++k) load(inputs_[k], places[i], packed_[i][k]);
    }
  }

  const RowPacks<F> places_;
  const Array<Operand<F>, kInputs> inputs_;
  typename F::Packed packed_[RowPacks<F>::kCount][kInputs];
  bool needs_scalars_ = false;
};

// Each thread works on one row. The block's first threads also report for one row each, so that the
// algebra of all its rows runs side by side.
template <class F>
class Rows {
  using Real = typename F::Real;

 public:
  CN_DEVICE Rows(const RowWave& wave, unsigned block)
      : wave_(wave),
        tiling_(wave.tiling),
        piece_(block % tiling_.pieces),
        first_place_(int64_t{block / tiling_.pieces} * tiling_.block_rows),
        count_(int(smaller<int64_t>(tiling_.block_rows, wave.count - first_place_))),
        length_(int(smaller<int64_t>(tiling_.piece, tiling_.shape.columns() - first_column()))) {
    const int64_t first_row = wave.first + first_place_;
    first_group_ = unsigned(first_row % groups());
    entry_ = first_row / groups() + (first_group_ + slot()) / groups();
    group_ = (first_group_ + slot()) % groups();
  }

  // The block's row that the thread works on. One that has none idles on the last.
  CN_DEVICE int slot() const { return smaller(own_slot(), count_ - 1); }
  CN_DEVICE bool leads_row() const { return lane() == 0 && own_slot() < count_; }
  CN_DEVICE int length() const { return length_; }

  // The row that the thread reports for, its place in the wave, and that of its piece's sum.
  CN_DEVICE bool reports() const { return int(threadIdx.x) < count_; }
  CN_DEVICE OneChannel row() const { return {wave_.first + place()}; }
  CN_DEVICE int64_t place() const { return first_place_ + threadIdx.x; }
  CN_DEVICE int64_t sum_index() const { return piece_ * wave_.count + place(); }

  CN_DEVICE Operand<F> operand(const View& view) const {
    return {view, entry_ * view.outer_stride +
                      (group_ * tiling_.shape.columns() + first_column()) * F::kStep};
  }

  // The thread's packs, on the vector boundaries of that operand.
  CN_DEVICE RowPacks<F> packs(const Operand<F>& aligned_to) const {
    const int shift = tiling_.shape.columns() % F::kPack ? aligned_to.misalignment(0) : 0;
    RowPacks<F> packs{lane() * F::kPack - shift, tiling_.row_threads * F::kPack, 0};
    CN_UNROLL
    for (int i = 0; i < RowPacks<F>::kCount; ++i) {
      const int start = packs[i].start;
      packs.masks |= mask_of<F::kPack>(-start, length_ - start) << i * F::kPack;
    }
    if (own_slot() >= count_) packs.masks = 0;
    return packs;
  }

  // Merges the values of each row's threads, in a fixed order. The result is valid in the threads
  // that report. The whole block calls it.
  template <class T>
  CN_DEVICE T merge_along_rows(T value) const {
    __shared__ T of_teams[kMostBlockRows];
    const int team = smaller(tiling_.row_threads, kWarpSize), bits = __popc(team - 1);
    for (int lanes = 1; lanes < team; lanes *= 2) value = merge(value, exchange(value, lanes));
    if ((threadIdx.x & (team - 1)) == 0) of_teams[threadIdx.x >> bits] = value;
    __syncthreads();
    T total{};
    const int teams = reports() ? tiling_.row_threads >> bits : 0;
    for (int k = 0; k < teams; ++k) total = merge(total, of_teams[threadIdx.x * teams + k]);
    return total;
  }

  // Calls make() in each thread that reports, and returns the results by slot. The whole block
  // calls it.
  template <class Make>
  CN_DEVICE const auto* share(Make make) const {
    __shared__ decltype(make()) values[kMostBlockRows];
    if (reports()) values[threadIdx.x] = make();
    __syncthreads();
    return values;
  }

  // The parameters of the thread's row.
  struct RowParameters {
    CN_DEVICE Affine<Real> at(int sample) const {
      // Samples outside a pack's mask may ask for a column that does not exist.
      const unsigned column = first_column + clamp(sample, 0, last);
      const int index = first_index + int(uint64_t{column} * reciprocal >> 31);
      return table.at(index, F::kPack);
    }

    ParameterTable<Real> table;
    int first_index, first_column, last;
    unsigned reciprocal;
  };

  // The whole block calls it, and may use the result after its next barrier.
  CN_DEVICE RowParameters parameters(const Parameters& given,
                                     const ParameterTable<Real>& in_scratch) const {
    const RowShape& shape = tiling_.shape;
    RowParameters found{in_scratch, int(group_ * shape.members), first_column(), length_ - 1,
                        tiling_.reciprocal};
    if (tiling_.staged_channels == 0) return found;
    found.table = stage<Real>(given, first_group_ * shape.members, tiling_.staged_channels,
                              shape.channels(), F::kPack);
    found.first_index = int(slot() % groups() * shape.members);
    return found;
  }

 private:
  CN_DEVICE int lane() const { return threadIdx.x & (tiling_.row_threads - 1); }
  CN_DEVICE int own_slot() const { return threadIdx.x >> __popc(tiling_.row_threads - 1); }
  CN_DEVICE unsigned groups() const { return unsigned(tiling_.shape.groups); }
  CN_DEVICE int first_column() const { return piece_ * tiling_.piece; }

  const RowWave& wave_;
  const RowTiling& tiling_;
  const int piece_;
  const int64_t first_place_;
  const int count_, length_;
  int64_t entry_;
  unsigned first_group_, group_;
};

}  // namespace complexnorm::cuda
