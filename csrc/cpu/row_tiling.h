// How the rows of a call lie in memory, and how they are cut. The cuts follow from the geometry
// alone, so neither threads nor the scratch limit can change a result.
//
// A row is one set: of a layer norm, or one group of one entry. A chunk is the rows that go through
// all three phases together, while they stay in cache. They belong to one group, so they share
// their parameters.
//
//               group 0              group 1
//             piece 0   piece 1    piece 0   piece 1
//   chunk 0  [ block  ][ block  ] [ block  ][ block  ] \ tile, which has its own sums of the
//   chunk 1  [        ][        ] [        ][        ] /       parameters' gradients
//   chunk 2  [        ][        ] [        ][        ] \ tile
//   chunk 3  [        ][        ] [        ][        ] /
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "core/view.h"
#include "cpu/passes.h"

namespace complexnorm::cpu {

// A row is some runs of adjacent samples. With the channels a and b in a group, these occur:
//
//   layer norm, (N, C)       a b          one run
//   short planes             a a a b b b  one run, with an `inner` of 3
//   channels last            a b | a b    a run for each position, or for a few adjacent ones
//   longer planes            a a a a a a | b b b b b b     `runs_are_channels`
//
// A column is what has parameters of its own in a table: a place within the runs, or in the last
// case a whole run.
struct RowShape {
  static RowShape of_layer_norm(const Geometry& geometry);
  // Nothing if the group norm is faster as cells, as it is if those repay the algebra of each.
  static std::optional<RowShape> of_group_norm(const Geometry& geometry);

  int64_t columns() const { return runs_are_channels ? runs : width; }

  int64_t entries, groups, members;
  int64_t runs, width;
  int64_t inner = 1;  // column j belongs to the group's channel j / inner % members
  bool runs_are_channels = false;
  int64_t positions = 1;  // in a run, with channels last
};

struct RowTiling {
  // `sample_bytes` counts one tensor. `tensors` are read, and `sums` says whether the parameters'
  // gradients are wanted.
  RowTiling(const RowShape& shape, int64_t sample_bytes, int tensors, bool sums, bool streams,
            bool activated);

  // In numbers. The tables have a piece for each piece of each group.
  int64_t piece_size() const { return (kNumbersPerColumn + activated) * piece; }
  int64_t first_slope() const { return activated ? kNumbersPerColumn * piece : 0; }
  int64_t table_size() const { return shape.groups * pieces * piece_size(); }

  // Calls visit(first entry, entries, whether it is the first) on each chunk of a tile.
  template <class Visit>
  void for_each_chunk(int64_t tile, Visit visit) const {
    const int64_t begin = shape.entries * tile / tiles, end = shape.entries * (tile + 1) / tiles;
    const int64_t height = ceil_div(end - begin, ceil_div(end - begin, chunk_rows));
    for (int64_t entry = begin; entry < end; entry += height) {
      visit(entry, std::min(height, end - entry), entry == begin);
    }
  }

  RowBlock block(int64_t first_entry, int64_t entries, int64_t group, int64_t index) const;

  RowShape shape;
  bool streams, activated;
  int64_t piece, pieces;  // a piece has so many columns, and whole channels
  // With so few rows, each piece of a table is used just once. It then never leaves the stack.
  bool is_one_chunk;
  int64_t chunk_rows, tiles;
};

}  // namespace complexnorm::cpu
