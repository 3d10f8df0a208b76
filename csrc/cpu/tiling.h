// Cuts a tensor into blocks. The cuts follow from the geometry alone and fix the order of every
// sum, so neither the number of threads nor the choice of channels can change a result.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/view.h"
#include "cpu/passes.h"
#include "cpu/threads.h"

namespace complexnorm::cpu {

class Tiling {
 public:
  // Without a reduce phase there is no sum to keep in order, and blocks follow the memory.
  Tiling(const Geometry& geometry, bool reduces, bool streams);

  const Geometry& geometry() const { return geometry_; }
  Order order() const { return order_; }
  // The most channels that one block may span.
  int64_t block_channels() const { return block_channels_; }
  // Whether a block that spans fewer is just as fast for each.
  bool can_narrow() const { return fold_ == 1 && geometry_.outer <= block_rows_; }
  // A cell's blocks form this many tiles. Each tile has a partial sum, and may have a thread.
  int64_t tiles() const { return tiles_; }

  template <class Visit>
  void for_each_block(CellRun channels, int64_t tile, Direction direction, Visit visit) const {
    const int64_t begin = blocks_ * tile / tiles_, end = blocks_ * (tile + 1) / tiles_;
    for (int64_t i = begin; i < end; ++i) {
      const int64_t index = direction == Direction::kAscending ? i : begin + end - 1 - i;
      const int64_t row = (pieces_ == 1 ? index : index / pieces_) * block_rows_;
      const int64_t rows = std::min(block_rows_, geometry_.outer - row);
      if (order_ == Order::kPlanes) {
        const int64_t start = pieces_ == 1 ? 0 : index % pieces_ * piece_;
        const int64_t width = std::min(piece_, geometry_.inner - start);
        visit(Block{channels.batch, row, channels.first, start, rows, 1, width, 1, channels.count,
                    streams_});
      } else {
        visit_columns(channels, row, rows, visit);
      }
    }
  }

 private:
  void cut_planes(bool reduces);
  void cut_columns();

  // Rows that are narrower than a block are folded: `fold_` of them lie side by side. With 3
  // channels a, b, c and a fold of 2, rows 0 to 5 are summed in six columns:
  //
  //   a0 b0 c0 a1 b1 c1
  //   a2 b2 c2 a3 b3 c3
  //   a4 b4 c4 a5 b5 c5
  template <class Visit>
  void visit_columns(CellRun channels, int64_t row, int64_t rows, Visit& visit) const {
    const auto visit_rows = [&](int64_t first, int64_t count, int64_t step, int64_t side_by_side) {
      if (count == 0) return;
      visit(Block{channels.batch, first, channels.first, 0, count, step,
                  side_by_side * channels.count * geometry_.inner, geometry_.inner, channels.count,
                  streams_});
    };
    const int64_t folded = rows / fold_;
    if (channels.count == geometry_.channels) {
      visit_rows(row, folded, fold_, fold_);
    } else {  // the same sums in the same order, from rows that are no longer adjacent
      for (int64_t phase = 0; phase < fold_; ++phase) visit_rows(row + phase, folded, fold_, 1);
    }
    visit_rows(row + folded * fold_, rows % fold_, 1, 1);
  }

  Geometry geometry_;
  bool streams_;
  Order order_;
  int64_t block_channels_ = 1;
  int64_t block_rows_ = 1;
  int64_t pieces_ = 1, piece_ = 0;  // a long plane is cut into pieces of this length
  int64_t fold_ = 1;                // narrow rows are laid side by side to fill the vectors
  int64_t blocks_, tiles_;
};

}  // namespace complexnorm::cpu
