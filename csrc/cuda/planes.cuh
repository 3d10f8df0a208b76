// Planes order: a block takes a piece of some planes of one channel, and its threads adjacent
// packs.
//
// Packs are laid on the vector boundaries of memory, not on the start of the plane. A plane of odd
// size thus has a partial pack at each end, and whole, aligned ones between:
//
//   memory   |. . a a|a a a a|a a a .|        |. b b b|b b b b|b b . .|
//   thread       0       1       2                3       4       5
//
// Threads run on from one plane into the next, so short planes keep them all busy too.
#pragma once

#include <cstdint>

#include "cuda/operand.cuh"
#include "cuda/tiling.h"

namespace complexnorm::cuda {

template <class F>
class Planes {
 public:
  using Format = F;
  static constexpr bool kOneChannel = true, kIsFused = false;

  CN_DEVICE Planes(const Wave& wave, unsigned block)
      : wave_(wave),
        batch_(block / wave.blocks_per_batch),
        place_across_(block % wave.blocks_across),
        split_(block % wave.blocks_per_batch / wave.blocks_across) {
    const Tiling& tiling = wave.tiling;
    first_row_ = int64_t{split_ / tiling.pieces} * tiling.block_rows;
    first_sample_ = int64_t{split_ % tiling.pieces} * packs() * F::kPack;
    rows_ = unsigned(smaller<int64_t>(tiling.block_rows, tiling.geometry.outer - first_row_));
    begin_ = first_sample_ == 0 ? 0 : -F::kPack;
    end_ = int(smaller<int64_t>(packs() * F::kPack, tiling.geometry.inner - first_sample_));
    row_ = threadIdx.x / packs();
    pack_ = threadIdx.x % packs();
  }

  CN_DEVICE Cell<OneChannel> cell() const { return wave_.locate(batch(), channel()); }
  CN_DEVICE int64_t place() const { return batch_ * wave_.count + place_across_; }
  CN_DEVICE int64_t first_channel() const { return channel(); }
  CN_DEVICE int width() const { return 1; }
  CN_DEVICE bool reports() const { return threadIdx.x == 0; }
  CN_DEVICE int64_t sum_index() const { return wave_.sum_index(place(), split_); }
  CN_DEVICE int slot() const { return 0; }

  // A block with nothing but a plane's spare pack ends before it starts, and takes the last sample.
  CN_DEVICE Vec2<typename F::Real> sample(const Operand<F>& x, int at) const {
    return x.sample(uint64_t{rows_} * at >> 8, smaller(int(int64_t{end_} * at >> 8), end_ - 1));
  }

  CN_DEVICE Operand<F> operand(const View& view) const {
    return {view, batch() * view.batch_stride + first_row_ * view.outer_stride +
                      channel() * view.channel_stride + first_sample_ * F::kStep};
  }

  CN_DEVICE bool done() const { return row_ >= rows_; }

  CN_DEVICE Place next(const Operand<F>& aligned_to) {
    // If the plane's length is a multiple of the pack's, every plane starts aligned, unless the
    // view itself starts at an odd offset. The tiling then has no room for a partial pack at each
    // end.
    const int may_shift = wave_.tiling.geometry.inner % F::kPack == 0 ? 0 : ~0;
    const int start = int(pack_) * F::kPack - (aligned_to.misalignment(row_) & may_shift);
    const Mask mask = done() ? 0 : mask_of<F::kPack>(begin_ - start, end_ - start);
    const Place next{row_, start, mask, mask};
    step();
    return next;
  }

  // A piece that the plane's end cuts short is whole only up to there.
  CN_DEVICE unsigned whole_steps() const {
    if (end_ < int(packs()) * F::kPack) return end_ < 0 ? 0 : end_ / (F::kPack * kThreads);
    return unsigned(uint64_t{rows_} * packs() / kThreads);
  }

  CN_DEVICE Place next_whole() {
    const Place next = whole_place<F::kPack>(row_, int(pack_) * F::kPack);
    step();
    return next;
  }

  CN_DEVICE int64_t first_row() const { return first_row_; }
  CN_DEVICE int rows() const { return int(rows_); }
  CN_DEVICE Planes slice(int first, int count) const {
    Planes part = *this;
    part.first_row_ += first;
    part.rows_ = count;
    return part;
  }
  CN_DEVICE unsigned row_of(const Place& place, int) const { return place.row; }

  // A thread works on the samples that it loads.
  CN_DEVICE typename F::Samples warp_transpose(const typename F::Samples& samples) const {
    return samples;
  }

 private:
  CN_DEVICE void step() {
    row_ += wave_.tiling.step_rows;
    pack_ += wave_.tiling.step_packs;
    if (pack_ >= packs()) {
      pack_ -= packs();
      ++row_;
    }
  }

  CN_DEVICE int64_t batch() const { return wave_.first_batch + batch_; }
  CN_DEVICE int64_t channel() const { return wave_.first + place_across_; }
  CN_DEVICE unsigned packs() const { return wave_.tiling.block_packs; }

  const Wave& wave_;
  const unsigned batch_, place_across_, split_;
  int64_t first_row_, first_sample_;  // the block's corner
  unsigned rows_;
  int begin_, end_;      // the samples of the plane that it can reach
  unsigned row_, pack_;  // the thread's next pack
};

}  // namespace complexnorm::cuda
