// Columns order, for channels last and tiny planes: a block takes a stretch of rows of up to 32
// columns, where a row holds channels * inner samples.
//
// A pack then spans up to eight channels, whose sums and coefficients would not fit in a thread's
// registers. So the kPack threads that load the same columns of successive rows transpose their
// square, and each works on one column:
//
//   thread 0 loads a0 b0 and works on a0 a1
//   thread 1 loads a1 b1 and works on b0 b1
#pragma once

#include <cstdint>

#include "cuda/operand.cuh"
#include "cuda/tiling.h"

namespace complexnorm::cuda {

template <class F>
class Columns {
 public:
  using Format = F;
  static constexpr bool kOneChannel = false, kIsFused = false;

  CN_DEVICE Columns(const Wave& wave, unsigned block)
      : wave_(wave),
        batch_(block / wave.blocks_per_batch),
        split_(block % wave.blocks_per_batch / wave.blocks_across) {
    const Tiling& tiling = wave.tiling;
    first_row_ = int64_t{split_} * tiling.block_rows;
    first_column_ = wave.first_block_column() + int64_t{block % wave.blocks_across} * width();
    rows_ = int(smaller<int64_t>(tiling.block_rows, tiling.geometry.outer - first_row_));
    begin_ = int(clamp<int64_t>(wave.first_column() - first_column_, 0, width()));
    end_ = int(smaller<int64_t>(wave.end_column() - first_column_, width()));
  }

  CN_DEVICE Cell<OneChannel> cell() const { return wave_.locate(batch(), channel()); }
  CN_DEVICE int64_t place() const { return wave_.place(batch(), channel()); }
  CN_DEVICE int64_t first_channel() const { return (first_column_ + begin_) / inner(); }
  CN_DEVICE int width() const { return wave_.tiling.width; }
  CN_DEVICE bool reports() const { return int(threadIdx.x) < width() && slot() == column(); }
  CN_DEVICE int64_t sum_index() const {
    return wave_.sum_index(place(), split_ * inner() + (first_column_ + slot()) % inner());
  }
  // A thread whose column is outside the wave idles on the nearest one inside.
  CN_DEVICE int slot() const { return clamp(column(), begin_, end_ - 1); }

  CN_DEVICE Vec2<typename F::Real> sample(const Operand<F>& x, int at) const {
    return x.sample(unsigned(int64_t{rows_} * at >> 8), slot());
  }

  CN_DEVICE Operand<F> operand(const View& view) const {
    return {view, batch() * view.batch_stride + first_row_ * view.outer_stride +
                      first_column_ * F::kStep};
  }

  // The same in all threads of the block, as warp_transpose() needs.
  CN_DEVICE bool done() const { return rows_done_ >= rows_; }

  CN_DEVICE Place next(const Operand<F>&) {
    const int row = rows_done_ + row_in_step();
    rows_done_ += wave_.tiling.step_rows;
    return {unsigned(row), start(),
            row < rows_ ? mask_of<F::kPack>(begin_ - start(), end_ - start()) : 0,
            mask_of<F::kPack>(0, rows_ - (row - row_in_square()))};
  }

  CN_DEVICE unsigned whole_steps() const {
    return end_ - begin_ == width() ? unsigned(rows_) >> __popc(wave_.tiling.step_rows - 1) : 0;
  }

  CN_DEVICE Place next_whole() {
    const unsigned row = rows_done_ + row_in_step();
    rows_done_ += wave_.tiling.step_rows;
    return whole_place<F::kPack>(row, start());
  }

  CN_DEVICE int64_t first_row() const { return first_row_; }
  CN_DEVICE int rows() const { return rows_; }
  CN_DEVICE Columns slice(int first, int count) const {
    Columns part = *this;
    part.first_row_ += first;
    part.rows_ = count;
    return part;
  }
  CN_DEVICE unsigned row_of(const Place& place, int sample) const {
    return place.row - row_in_square() + sample;
  }

  // Transposes, by swapping the off-diagonal quarters of ever larger squares. Its own inverse.
  CN_DEVICE typename F::Samples warp_transpose(typename F::Samples samples) const {
    CN_UNROLL
    for (int half = 1; half < F::kPack; half *= 2) {
      const bool is_lower = row_in_square() & half;
      CN_UNROLL
      for (int left = 0; left < F::kPack; ++left) {
        if (left & half) continue;
        const auto a = samples[left], b = samples[left | half];
        const auto received = exchange(choose(is_lower, a, b), half * across());
        samples[left] = choose(is_lower, received, a);
        samples[left | half] = choose(is_lower, b, received);
      }
    }
    return samples;
  }

 private:
  // Part by part: choosing between structs would take their addresses, and so put them in memory.
  template <class T>
  static CN_DEVICE Vec2<T> choose(bool first, Vec2<T> a, Vec2<T> b) {
    return {first ? a.re : b.re, first ? a.im : b.im};
  }
  static CN_DEVICE uint32_t choose(bool first, uint32_t a, uint32_t b) { return first ? a : b; }

  CN_DEVICE int64_t batch() const { return wave_.first_batch + batch_; }
  CN_DEVICE int64_t channel() const { return (first_column_ + slot()) / inner(); }
  CN_DEVICE int64_t inner() const { return wave_.tiling.geometry.inner; }
  CN_DEVICE unsigned across() const { return wave_.tiling.block_packs; }  // threads in a row
  // That is a power of two. Short of registers, nvcc would repeat a division in every round.
  CN_DEVICE unsigned row_in_step() const { return threadIdx.x >> __popc(across() - 1); }
  CN_DEVICE unsigned pack_in_row() const { return threadIdx.x & (across() - 1); }
  CN_DEVICE int row_in_square() const { return row_in_step() % F::kPack; }
  CN_DEVICE int start() const { return pack_in_row() * F::kPack; }    // of what it loads
  CN_DEVICE int column() const { return start() + row_in_square(); }  // that it works on

  const Wave& wave_;
  const unsigned batch_, split_;
  int64_t first_row_, first_column_;  // the block's corner
  int rows_, rows_done_ = 0;
  int begin_, end_;  // the block's columns that are in the wave
};

}  // namespace complexnorm::cuda
