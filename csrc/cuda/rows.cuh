// One block's part of the rows, which row_tiling.h shows. As in planes order, packs are laid on the
// vector boundaries of memory.
#pragma once

#include <cstdint>

#include "core/rows.h"
#include "cuda/accumulator.cuh"
#include "cuda/order.cuh"
#include "cuda/parameter_table.cuh"
#include "cuda/row_tiling.h"

namespace complexnorm::cuda {

// Where a thread's packs lie. With kWhole, each is either whole and aligned in every tensor, or
// absent.
template <class F, bool kWhole>
struct RowPacks {
  static constexpr int kCount = held_samples(sizeof(typename F::Stored)) / F::kPack;

  CN_DEVICE Place operator[](int i) const {
    const Mask all = (1u << F::kPack) - 1, mask = masks >> i * F::kPack & all;
    return {0, first + i * stride, mask, kWhole ? all : mask, kWhole};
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
template <class F, bool kWhole, int kInputs>
class HeldPacks {
  using Places = RowPacks<F, kWhole>;

 public:
  CN_DEVICE HeldPacks(const Places& places, const Array<Operand<F>, kInputs>& inputs)
      : places_(places), inputs_(inputs) {
    for_each_load(places_, [&](const Operand<F>& input, const Place& place, auto& packed) {
      packed = input.load_vectors(place);
      if (!kWhole) needs_scalars_ |= input.needs_scalars(place);
    });
  }

  // As in PackReader, these come when every vector is under way.
  CN_DEVICE void load_scalars() {
    if constexpr (kWhole) return;
    const Places places = places_.anew();
    if (!needs_scalars_) return;
    for_each_load(places, [](const Operand<F>& input, const Place& place, auto& packed) {
      input.load_scalars(place, packed);
    });
  }

  // Calls visit(place, samples) on each pack that is not empty, with samples[k] from inputs[k].
  template <class Visit>
  CN_DEVICE void for_each(Visit visit) const {
    const Places places = places_.anew();
    CN_UNROLL
    for (int i = 0; i < Places::kCount; ++i) {
      typename F::Samples samples[kInputs];
      CN_UNROLL
      for (int k = 0; k < kInputs; ++k) samples[k] = F::unpack(packed_[i][k]);
      if (places[i].stored) visit(places[i], samples);
    }
  }

 private:
  template <class Load>
  CN_DEVICE void for_each_load(const Places& places, Load load) {
    CN_UNROLL
    for (int i = 0; i < Places::kCount; ++i) {
      CN_UNROLL
      for (int k = 0; k < kInputs; ++k) load(inputs_[k], places[i], packed_[i][k]);
    }
  }

  const Places places_;
  const Array<Operand<F>, kInputs> inputs_;
  typename F::Packed packed_[Places::kCount][kInputs];
  bool needs_scalars_ = false;
};

// Each thread works on one row. The block's first threads also report for one row each, so that the
// algebra of all its rows runs side by side.
template <class F, RowKind kKind>
class Rows {
  static constexpr bool kWhole = kKind != RowKind::kAny;

 public:
  using Format = F;
  using Real = typename F::Real;
  template <int kInputs>
  using Held = HeldPacks<F, kWhole, kInputs>;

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
  CN_DEVICE RowPacks<F, kWhole> packs(const Operand<F>& aligned_to) const {
    const int shift =
        !kWhole && tiling_.shape.columns() % F::kPack ? aligned_to.misalignment(0) : 0;
    RowPacks<F, kWhole> packs{lane() * F::kPack - shift, tiling_.row_threads * F::kPack, 0};
    CN_UNROLL
    for (int i = 0; i < packs.kCount; ++i) {
      const int start = packs[i].start;
      // One bit stands for a whole pack.
      const Mask mask = kWhole ? start < length_ : mask_of<F::kPack>(-start, length_ - start);
      packs.masks |= mask << i * F::kPack;
    }
    if (own_slot() >= count_) packs.masks = 0;
    return packs;
  }

  // Adds up the sums of each row's threads, in a fixed order: in pairs within a warp, which rounds
  // little, and then in float64. The result is valid in the threads that report. The whole block
  // calls it.
  template <class Sums>
  CN_DEVICE auto merge_along_rows(const Sums& sums) const {
    const Sums* const of_teams = merge_in_teams(sums);
    decltype(in_float64(sums)) total{};
    const int count = reports() ? teams() : 0;
    for (int k = 0; k < count; ++k)
      total = merge(total, in_float64(of_teams[threadIdx.x * count + k]));
    return total;
  }

  // The same without float64, for all threads.
  template <class Sums>
  CN_DEVICE Sums merge_for_all(const Sums& sums) const {
    const Sums* const of_teams = merge_in_teams(sums) + own_slot() * teams();
    Sums total = of_teams[0];
    for (int k = 1; k < teams(); ++k) total = merge(total, of_teams[k]);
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
    CN_DEVICE ColumnParameters<Real> at(const Place& place, int i) const {
      if constexpr (kWhole) {
        const int64_t first =
            table.position(unsigned(first_column + place.start) / F::kPack, 0, F::kPack);
        return {table.affine(first + table.position(0, i, F::kPack)), 1};
      } else {
        if (!table.weights) return {{diagonal(Real(1), Real(1)), {}}, 1};
        // Samples outside a pack's mask may ask for a column that does not exist.
        const unsigned column = first_column + clamp(place.start + i, 0, last);
        const unsigned index = first_index + unsigned(uint64_t{column} * reciprocal >> 31);
        const unsigned position = table.position(index / F::kPack, index % F::kPack, F::kPack);
        return {table.affine(position), table.slopes ? table.slopes[position] : 1};
      }
    }

    CN_DEVICE bool is_activated() const { return !kWhole && table.slopes; }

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
    if (kWhole ? kKind == RowKind::kWhole : tiling_.staged_channels == 0) return found;
    found.table = stage<Real, !kWhole>(given, first_group_ * shape.members, tiling_.staged_channels,
                                       shape.channels(), F::kPack);
    found.first_index = int(slot() % groups() * shape.members);
    return found;
  }

 private:
  // A team is the threads of a row that are in one warp.
  CN_DEVICE int teams() const { return (tiling_.row_threads + kWarpSize - 1) / kWarpSize; }

  template <class Sums>
  CN_DEVICE const Sums* merge_in_teams(Sums sums) const {
    __shared__ Sums of_teams[kMostBlockRows];
    const int team = smaller(tiling_.row_threads, kWarpSize);
    for (int lanes = 1; lanes < team; lanes *= 2) sums = merge(sums, exchange(sums, lanes));
    if ((threadIdx.x & (team - 1)) == 0) of_teams[threadIdx.x >> __popc(team - 1)] = sums;
    __syncthreads();
    return of_teams;
  }

  CN_DEVICE int lane() const { return threadIdx.x & (tiling_.row_threads - 1); }
  CN_DEVICE int own_slot() const { return threadIdx.x >> __popc(tiling_.row_threads - 1); }
  CN_DEVICE unsigned groups() const { return kWhole ? 1 : unsigned(tiling_.shape.groups); }
  CN_DEVICE int first_column() const { return piece_ * tiling_.piece; }

  const RowWave& wave_;
  const RowTiling& tiling_;
  const int piece_;
  const int64_t first_place_;
  const int count_, length_;
  int64_t entry_;
  unsigned first_group_, group_;
};

// Calls visit(Tag<Rows>) for the wave's rows in the geometry's format. float64 is bound by its
// arithmetic, and would gain nothing by shorter kernels.
template <class Real, class Visit>
void with_rows(const RowWave& wave, const Geometry& geometry, Visit visit) {
  with_format<Real>(geometry, [&](auto format) {
    using F = decltype(format);
    if constexpr (std::is_same_v<Real, float>) {
      const RowKind kind = wave.tiling.kind;
      if (kind == RowKind::kWhole) return visit(Tag<Rows<F, RowKind::kWhole>>{});
      if (kind == RowKind::kWholeAndStaged) return visit(Tag<Rows<F, RowKind::kWholeAndStaged>>{});
    }
    visit(Tag<Rows<F, RowKind::kAny>>{});
  });
}

}  // namespace complexnorm::cuda
