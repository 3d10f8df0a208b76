// The four passes in columns order: every lane has its own channel, coefficients and sums.
// No arithmetic crosses lanes, so a channel's result does not depend on its neighbours.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/moments.h"
#include "core/pointwise.h"
#include "cpu/passes.h"
#include "cpu/simd/operand.h"

namespace complexnorm::cpu {

template <class Operand>
struct Columns {
  using Real = typename Operand::Real;
  using V = typename Operand::V;
  using Wide = typename Operand::Wide;
  static constexpr int kPack = Operand::kPack;
  static constexpr int kMaxPacks = kMaxColumns / kPack;

  // A strip is one pack wide. Its coefficients stay in registers for this many rows.
  // Taller strips were slower: rows that are 4 KiB apart compete for one set of the cache.
  static constexpr int kReduceRows = 8;
  static constexpr int kApplyRows = 2;
  static_assert(kReduceRows <= kTermsPerFlush);

  static CN_INLINE Operand operand(const View& view, const Block& block, int64_t height) {
    return {view, block, {std::max(height, ceil_div(Operand::kSamplesAhead, block.width)), 0}};
  }

  struct Strip {
    int pack;
    int64_t column, first_row, end_row;
  };

  template <class Visit>
  static CN_INLINE void for_each_strip(const Block& block, int64_t height, Visit visit) {
    const int64_t rows = block.rows;
    const int whole = block.width / kPack, rest = block.width % kPack;
    for (int64_t row = 0; row < rows; row += height) {
      const int64_t end = std::min(row + height, rows);
      for (int pack = 0; pack < whole; ++pack) visit(Strip{pack, pack * kPack, row, end}, Whole{});
      if (rest) visit(Strip{whole, whole * kPack, row, end}, rest);
    }
  }

  // Calls visit(pack, lane, channel) from left to right.
  template <class Visit>
  static CN_INLINE void for_each_column(const Block& block, Visit visit) {
    for (unsigned column = 0; column < block.width;) {
      for (int64_t channel = 0; channel < block.channels; ++channel) {
        for (int64_t i = 0; i < block.inner; ++i, ++column) {
          visit(column / kPack, Operand::lane_of(column % kPack), channel);
        }
      }
    }
  }

  template <template <class> class Map>
  static void spread(const Block& block, const Map<Real>* channels, Map<V>* table) {
    table[(block.width - 1) / kPack] = Map<V>{};  // idle lanes should compute on plain zeros
    for_each_column(block, [&](int pack, int lane, int64_t channel) {
      set_lane(table[pack], lane, channels[channel]);
    });
  }

  [[gnu::flatten]] static void moments(const Block& block, const View& input, Moments* totals) {
    const Operand x = operand(input, block, kReduceRows);
    Vec2<Wide> pivots[kMaxPacks];
    OffsetSums<Wide> table[kMaxPacks];
    for_each_strip(block, kReduceRows, [&](Strip strip, auto count) {
      if (strip.first_row == 0) {
        pivots[strip.pack] = widen(x.load(0, strip.column, count));
        table[strip.pack] = OffsetSums<Wide>{};
      }
      Vec2<Wide> pivot = pivots[strip.pack];
      OffsetSums<Wide> sums = table[strip.pack];
      for (int64_t row = strip.first_row; row < strip.end_row; ++row) {
        accumulate(sums, widen(x.load(row, strip.column, count)) - pivot);
      }
      table[strip.pack] = sums;
    });
    const double count = block.rows;
    for_each_column(block, [&](int pack, int lane, int64_t channel) {
      const Moments column = to_moments(get_lane<double>(table[pack], lane),
                                        get_lane<double>(pivots[pack], lane), count);
      totals[channel] = merge(totals[channel], column);
    });
  }

  template <bool kActivated>
  [[gnu::flatten]] static void forward(const Block& block, const ForwardMap<Real>* channels,
                                       const View& input, const View& output) {
    const Operand x = operand(input, block, kApplyRows), y = operand(output, block, kApplyRows);
    ForwardMap<V> maps[kMaxPacks];
    spread(block, channels, maps);
    for_each_strip(block, kApplyRows, [&](Strip strip, auto count) {
      ForwardMap<V> map = maps[strip.pack];
      for (int64_t row = strip.first_row; row < strip.end_row; ++row) {
        y.store(row, strip.column, count,
                forward_sample<kActivated>(map, x.load(row, strip.column, count)));
      }
    });
  }

  template <Saved kSaved>
  [[gnu::flatten]] static void gradient_sums(const Block& block, const BackwardMap<Real>* channels,
                                             const View& grad_output, const View& saved,
                                             GradientSums<double>* totals) {
    const Operand g = operand(grad_output, block, kReduceRows);
    const Operand s = operand(kSaved == Saved::kNothing ? grad_output : saved, block, kReduceRows);
    BackwardMap<V> maps[kMaxPacks];
    spread(block, channels, maps);
    GradientSums<Wide> table[kMaxPacks];
    std::fill_n(table, ceil_div(block.width, kPack), GradientSums<Wide>{});
    for_each_strip(block, kReduceRows, [&](Strip strip, auto count) {
      Recovery<V> recovery = maps[strip.pack].recovery;
      GradientSums<V> recent{};
      for (int64_t row = strip.first_row; row < strip.end_row; ++row) {
        accumulate<kSaved>(recent, recovery, g.load(row, strip.column, count),
                           s.load(row, strip.column, count));
      }
      table[strip.pack] = merge(table[strip.pack], widen(recent));
    });
    for_each_column(block, [&](int pack, int lane, int64_t channel) {
      totals[channel] = merge(totals[channel], get_lane<double>(table[pack], lane));
    });
  }

  template <Saved kSaved>
  [[gnu::flatten]] static void backward(const Block& block, const BackwardMap<Real>* channels,
                                        const View& grad_output, const View& saved,
                                        const View& grad_input) {
    const Operand g = operand(grad_output, block, kApplyRows);
    const Operand s = operand(kSaved == Saved::kNothing ? grad_output : saved, block, kApplyRows);
    const Operand dx = operand(grad_input, block, kApplyRows);
    BackwardMap<V> maps[kMaxPacks];
    spread(block, channels, maps);
    for_each_strip(block, kApplyRows, [&](Strip strip, auto count) {
      BackwardMap<V> map = maps[strip.pack];
      for (int64_t row = strip.first_row; row < strip.end_row; ++row) {
        dx.store(row, strip.column, count,
                 backward_sample<kSaved>(map, g.load(row, strip.column, count),
                                         s.load(row, strip.column, count)));
      }
    });
  }
};

}  // namespace complexnorm::cpu
