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

  // Calls visit(pack, count) from left to right.
  template <class Visit>
  static CN_INLINE void for_each_pack(const Block& block, Visit visit) {
    const int whole = block.width / kPack, rest = block.width % kPack;
    for (int pack = 0; pack < whole; ++pack) visit(pack, Whole{});
    if (rest) visit(whole, rest);
  }

  template <class Visit>
  static CN_INLINE void for_each_strip(const Block& block, int64_t height, Visit visit) {
    const int64_t rows = block.rows;
    for (int64_t row = 0; row < rows; row += height) {
      const int64_t end = std::min(row + height, rows);
      for_each_pack(
          block, [&](int pack, auto count) { visit(Strip{pack, pack * kPack, row, end}, count); });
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

  // Gives each lane of `table` the map of its channel. The channels' maps lie `stride` numbers
  // apart.
  template <template <class> class Map>
  [[gnu::noinline, gnu::flatten]] static void spread(const Block& block,
                                                     const Map<Real>* of_channels, Map<V>* table,
                                                     int64_t stride = sizeof(Map<Real>) /
                                                                      sizeof(Real)) {
    constexpr int kFields = sizeof(Map<Real>) / sizeof(Real);
    const Real zeros[kFields] = {};  // idle lanes should compute on those
    const Real* sources[kMaxPacks][kPack];
    const int64_t packs = ceil_div(block.width, kPack);
    std::fill_n(sources[packs - 1], kPack, zeros);
    for_each_column(block, [&](int pack, int lane, int64_t channel) {
      sources[pack][lane] = reinterpret_cast<const Real*>(of_channels) + channel * stride;
    });
    for (int64_t pack = 0; pack < packs; ++pack) {
      transpose_fields<0, kFields>(sources[pack], reinterpret_cast<V*>(table + pack),
                                   std::make_index_sequence<kPack>{});
    }
  }

  template <int kFirst, int kFields, size_t... kLane>
  static CN_INLINE void transpose_fields(const Real* const* sources, V* fields,
                                         std::index_sequence<kLane...> lanes) {
    auto square = Transposition<V>::of(
        {Operand::template load_numbers<kFields - kFirst>(sources[kLane] + kFirst)...});
    ((kFirst + kLane < kFields ? void(fields[kFirst + kLane] = square[kLane]) : void()), ...);
    if constexpr (kFirst + kPack < kFields)
      transpose_fields<kFirst + kPack, kFields>(sources, fields, lanes);
  }

  static CN_INLINE void sum_in_float64(const Block& block, const Operand& x, const Vec2<V>* pivots,
                                       OffsetSums<Wide>* table, const bool* wanted) {
    for_each_strip(block, kReduceRows, [&](Strip strip, auto count) {
      if (!wanted[strip.pack]) return;
      Vec2<Wide> pivot = widen(pivots[strip.pack]);
      OffsetSums<Wide> sums = table[strip.pack];
      for (int64_t row = strip.first_row; row < strip.end_row; ++row) {
        accumulate(sums, widen(x.load(row, strip.column, count)) - pivot);
      }
      table[strip.pack] = sums;
    });
  }

  static CN_INLINE void sum_in_float32(const Block& block, const Operand& x, const Vec2<V>* pivots,
                                       OffsetSums<Wide>* table) {
    for_each_strip(block, kTermsPerFlush, [&](Strip strip, auto count) {
      Vec2<V> pivot = pivots[strip.pack];
      OffsetSums<V> recent{};
      for (int64_t row = strip.first_row; row < strip.end_row; ++row) {
        accumulate(recent, x.load(row, strip.column, count) - pivot);
      }
      table[strip.pack] = merge(table[strip.pack], widen(recent));
    });
  }

  [[gnu::flatten]] static void moments(const Block& block, const View& input, Moments* totals) {
    const Operand x = operand(input, block, kReduceRows);
    const int64_t packs = ceil_div(block.width, kPack);
    Vec2<V> pivots[kMaxPacks];
    for_each_pack(block,
                  [&](int pack, auto count) { pivots[pack] = x.load(0, pack * kPack, count); });
    const auto moments_in = [&](const OffsetSums<double>& sums, int pack, int lane) {
      return to_moments(sums, cast<double>(get_lane<Real>(pivots[pack], lane)), block.rows);
    };

    // Each column's choice of precision is its own, so that it does not depend on its neighbours.
    OffsetSums<Wide> quick[Operand::kIs16Bit ? kMaxPacks : 1], exact[kMaxPacks];
    bool keeps_quick[kMaxPacks][kPack] = {};
    bool needs_exact[kMaxPacks];
    std::fill_n(needs_exact, packs, !Operand::kIs16Bit);
    if constexpr (Operand::kIs16Bit) {
      clear(quick, packs);
      sum_in_float32(block, x, pivots, quick);
      for_each_column(block, [&](int pack, int lane, int64_t) {
        const OffsetSums<double> sums = get_lane<double>(quick[pack], lane);
        keeps_quick[pack][lane] = is_accurate_in_float32(sums, moments_in(sums, pack, lane), true);
        needs_exact[pack] |= !keeps_quick[pack][lane];
      });
    }
    clear(exact, packs);
    sum_in_float64(block, x, pivots, exact, needs_exact);
    for_each_column(block, [&](int pack, int lane, int64_t channel) {
      const OffsetSums<Wide>& sums =
          Operand::kIs16Bit && keeps_quick[pack][lane] ? quick[pack] : exact[pack];
      totals[channel] =
          merge(totals[channel], moments_in(get_lane<double>(sums, lane), pack, lane));
    });
  }

  template <bool kActivated>
  [[gnu::flatten]] static void forward(const Block& block, const ForwardMap<Real>* channels,
                                       const View& input, const View& output) {
    const Operand x = operand(input, block, kApplyRows), y = operand(output, block, kApplyRows);
    ForwardMap<V> maps[kMaxPacks];
    spread(block, channels, maps);
    const bool streams = block.streams;
    for_each_strip(block, kApplyRows, [&](Strip strip, auto count) {
      ForwardMap<V> map = maps[strip.pack];
      for (int64_t row = strip.first_row; row < strip.end_row; ++row) {
        y.store(row, strip.column, count,
                forward_sample<kActivated>(map, x.load(row, strip.column, count)), streams);
      }
    });
    if (streams) Operand::end_streaming();
  }

  template <Saved kSaved>
  [[gnu::flatten]] static void gradient_sums(const Block& block, const BackwardMap<Real>* channels,
                                             const View& grad_output, const View& saved,
                                             GradientSums<double>* totals) {
    const Operand g = operand(grad_output, block, kReduceRows);
    const Operand s = operand(kSaved == Saved::kNothing ? grad_output : saved, block, kReduceRows);
    Recovery<V> recoveries[kMaxPacks];
    spread(block, &channels->recovery, recoveries, sizeof(*channels) / sizeof(Real));
    GradientSums<Wide> table[kMaxPacks];
    clear(table, ceil_div(block.width, kPack));
    for_each_strip(block, kReduceRows, [&](Strip strip, auto count) {
      Recovery<V> recovery = recoveries[strip.pack];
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
    const bool streams = block.streams;
    for_each_strip(block, kApplyRows, [&](Strip strip, auto count) {
      BackwardMap<V> map = maps[strip.pack];
      for (int64_t row = strip.first_row; row < strip.end_row; ++row) {
        dx.store(row, strip.column, count,
                 backward_sample<kSaved>(map, g.load(row, strip.column, count),
                                         s.load(row, strip.column, count)),
                 streams);
      }
    });
    if (streams) Operand::end_streaming();
  }
};

}  // namespace complexnorm::cpu
