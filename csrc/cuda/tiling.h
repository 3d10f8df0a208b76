// Cuts a tensor into thread blocks. The cuts follow from the geometry alone and fix the order of
// every sum, so neither the card nor the choice of channels can change a result.
#pragma once

#include <cstdint>

#include "core/finish.h"
#include "core/view.h"
#include "core/waves.h"

namespace complexnorm::cuda {

constexpr int kThreads = 256;  // in every block
constexpr int kWarpSize = 32;
constexpr int kVectorBytes = 16;

// Keeps every grid below CUDA's limit of 2^31 - 1 blocks: with this many cells, each one gets a
// single block.
constexpr int64_t kMostCellsPerWave = 1 << 30;

// A block takes a rectangle: some rows (values of the outer index) by either a piece of one
// channel's planes or a few columns. Its corner is a 64-bit offset, but its sides fit in 32 bits,
// which halves the index arithmetic in the loops.
//
// A pack is the adjacent samples whose parts fill one vector if interleaved, and otherwise two.
struct Tiling {
  // A block of columns is narrowed until the blocks fill a card. With `has_row_statistics` it is
  // shortened instead, as each block reads the statistics of all its rows.
  explicit Tiling(const Geometry& geometry, bool has_row_statistics = false);

  // Whether one launch should run all three phases. Each block then holds whole sets.
  bool is_fused() const;

  Geometry geometry;
  bool by_columns;
  int pack;  // samples in a pack

  int block_rows, block_packs;  // the sides of the rectangle
  int width = 1;                // channels or columns in it: a power of two, at most a warp
  int pieces = 1;               // rectangles side by side in a plane
  // A thread steps kThreads packs on, which is so many rows and packs.
  int step_rows, step_packs;

  int64_t splits;         // blocks that share a cell or column; none if the tensor is empty
  int64_t sums_per_cell;  // partial sums: one for each split of each of its columns

 private:
  void cut_planes();
  void cut_columns(bool has_row_statistics);
  void cut_rows(int64_t splits);
};

// The cells that one round of launches works on: all of them, unless scratch is limited.
struct Wave : CellRange {
  Tiling tiling;

  bool is_last() const {
    return first + count == tiling.geometry.channels &&
           first_batch + batches == tiling.geometry.batches;
  }

  CN_INLINE Cell<OneChannel> locate(int64_t batch, int64_t channel) const {
    const Geometry& geometry = tiling.geometry;
    const int64_t cell = batch * geometry.channels + channel, members = geometry.set_channels;
    const int64_t set = members == 1 ? cell : cell / members;
    return {{channel},
            {set},
            {geometry.batches > 1 ? place(batch, channel) : channel},
            set * members == cell};
  }

  CN_INLINE Cell<OneChannel> locate(int64_t place) const {
    const int64_t batch = batches == 1 ? 0 : place / count;
    return locate(first_batch + batch, first + place - batch * count);
  }

  CN_INLINE int64_t first_column() const { return first * tiling.geometry.inner; }
  CN_INLINE int64_t end_column() const { return (first + count) * tiling.geometry.inner; }
  // Blocks start at a whole pack, so that a wave does not spoil the alignment.
  CN_INLINE int64_t first_block_column() const { return first_column() & -int64_t{tiling.pack}; }

  // Where a cell's partial sums lie in scratch. Those of neighbouring cells are adjacent.
  CN_INLINE int64_t sum_index(int64_t place, int64_t k) const { return k * cells() + place; }

  // Blocks that lie side by side, each on one channel or on `width` columns, have adjacent numbers.
  // The splits of a batch come next, and then the batches.
  unsigned blocks_across, blocks_per_batch, blocks;
};

Wave make_wave(const Tiling& tiling, const CellRange& cells);

// The samples in a pack.
int pack_of(const Geometry& geometry);

// For adjacent samples. Unless they fill whole packs, they may start anywhere in the first.
int64_t packs_to_cover(int64_t samples, int pack);

// The least power of two that is at least n, or `most`.
int power_of_two_at_least(int64_t n, int most);

// std::min and std::clamp are not device functions.
template <class T>
CN_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
CN_INLINE T clamp(T x, T low, T high) {
  return smaller(x < low ? low : x, high);
}

}  // namespace complexnorm::cuda
