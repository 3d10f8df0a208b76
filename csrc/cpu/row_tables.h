// Moves the parameters into the tables that the row kernels read, and their gradients out of the
// tables that those write. RowKernels describes the layout.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/jobs.h"
#include "cpu/row_tiling.h"

namespace complexnorm::cpu {

// Room for one piece of a table.
template <class T>
struct alignas(kTableAlignment) PieceOfTable {
  T numbers[(kNumbersPerColumn + 1) * kMaxRowPiece];
};

template <class Real>
class RowTables {
 public:
  RowTables(const RowKernels<Real>& kernels, const RowTiling& tiling)
      : kernels_(kernels), tiling_(tiling), pack_(kernels.pack) {
    for (int sample = 0; sample < pack_; ++sample) lanes_[sample] = kernels.lane_of(sample);
  }

  void fill(const Parameters& parameters, int64_t group, int64_t index, Real* table) const {
    const Mat2<void*>& w = parameters.weights.entries;
    const Mat2<void*>& b = parameters.biases.entries;
    const Piece piece = piece_of(group, index);
    int number = 0;
    for (const void* entry : {w.xx, w.xy, w.yx, w.yy, b.xx, b.yy}) {
      const ChannelArray& array = number < 4 ? parameters.weights : parameters.biases;
      const Real if_absent = number == 0 || number == 3 ? 1 : 0;
      fill_number(piece, array, entry, if_absent, table + pack_ * number++);
    }
    if (tiling_.activated) fill_slopes(piece, parameters, table + tiling_.first_slope());
  }

  // `table` has the sums over all rows.
  [[gnu::flatten]] void store(const ParameterGradients gradients, int64_t group, int64_t index,
                              const double* table) const {
    const Piece piece = piece_of(group, index);
    const int64_t inner = tiling_.shape.inner;
    const int64_t channels = std::min(piece.columns / inner, tiling_.shape.members);
    const auto sums_of = [&](int64_t column) {
      const auto sum = [&](int i) { return table[place_of(column) + i * pack_]; };
      return AffineGradients{{sum(0), sum(1), sum(2), sum(3)}, {sum(4), sum(5)}};
    };
    const auto slope_of = [&](int64_t column) {
      return gradients.slope ? table[tiling_.first_slope() + slope_place_of(column)] : 0;
    };
    for (int64_t c = 0; c < channels; ++c) {
      AffineGradients total = sums_of(c * inner);
      double slope = slope_of(c * inner);
      for (int64_t first = c * inner; first < piece.columns; first += channels * inner) {
        for (int64_t column = std::max(first, c * inner + 1); column < first + inner; ++column) {
          total = merge(total, sums_of(column));
          slope += slope_of(column);
        }
      }
      gradients.set(OneChannel{piece.first_channel + c}, total, slope);
    }
  }

 private:
  struct Piece {
    int64_t first_channel, columns;
  };

  Piece piece_of(int64_t group, int64_t index) const {
    const RowShape& shape = tiling_.shape;
    const int64_t first = index * tiling_.piece;
    return {group * shape.members + first / shape.inner,
            std::min(tiling_.piece, shape.columns() - first)};
  }

  // Of the column's first number. A pack's size is a power of two.
  int64_t place_of(int64_t column) const {
    return kNumbersPerColumn * (column & -pack_) + lanes_[column & (pack_ - 1)];
  }

  int64_t slope_place_of(int64_t column) const {
    return (column & -pack_) + lanes_[column & (pack_ - 1)];
  }

  void fill_slopes(const Piece& piece, const Parameters& parameters, Real* slopes) const {
    const int64_t inner = tiling_.shape.inner, members = tiling_.shape.members;
    std::fill_n(slopes, tiling_.piece, Real(parameters.slope(OneChannel{piece.first_channel})));
    if (!parameters.slopes || parameters.slopes.channel_stride == 0) return;
    for (int64_t c = 0, column = 0; column < piece.columns; c = c + 1 == members ? 0 : c + 1) {
      const Real slope = Real(parameters.slope(OneChannel{piece.first_channel + c}));
      for (int64_t i = 0; i < inner; ++i) slopes[slope_place_of(column++)] = slope;
    }
  }

  // Fills in one of the six numbers of each column. Idle lanes get `if_absent` too.
  void fill_number(const Piece& piece, const ChannelArray& array, const void* entry, Real if_absent,
                   Real* table) const {
    const int64_t inner = tiling_.shape.inner, members = tiling_.shape.members;
    const int64_t stride = array.channel_stride;
    if (!entry) return kernels_.fill(if_absent, piece.columns, table);
    kernels_.fill(if_absent, 1, table + kNumbersPerColumn * ((piece.columns - 1) & -pack_));
    with_stored_type(array.dtype, [&](auto stored) {
      const auto* const values =
          static_cast<const decltype(stored)*>(entry) + piece.first_channel * stride;
      int64_t column = 0;
      if constexpr (std::is_same_v<decltype(stored), float>) {
        if (inner == 1 && piece.columns <= members) {
          const int64_t readable = tiling_.shape.groups * members - piece.first_channel;
          column = kernels_.copy(values, stride, std::min(piece.columns, readable - 1), table);
        }
      }
      for (int64_t c = column; column < piece.columns; c = c + 1 == members ? 0 : c + 1) {
        const Real value = Real(to_double(values[c * stride]));
        for (int64_t i = 0; i < inner; ++i) table[place_of(column++)] = value;
      }
    });
  }

  const RowKernels<Real>& kernels_;
  const RowTiling& tiling_;
  const int pack_;
  int lanes_[kWidestVector];
};

}  // namespace complexnorm::cpu
