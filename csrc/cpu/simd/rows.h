// The passes of layer norm: along each row, with the row's map in registers and the parameters
// coming from a table. They reuse the loops of planes order, to which each row is a channel with
// one plane: `block.channels` counts the rows.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/rows.h"
#include "cpu/passes.h"
#include "cpu/simd/planes.h"

namespace complexnorm::cpu {

template <class Operand>
struct Rows {
  using Real = typename Operand::Real;
  using V = typename Operand::V;
  using Wide = typename Operand::Wide;
  using Loops = Planes<Operand>;
  static constexpr int kPack = Operand::kPack;

  // The hardware's prefetchers lose their way between one phase of a few rows and the next.
  static constexpr Lookahead kAhead{0, Operand::kSamplesAhead};

  static int lane_of(int sample) { return Operand::lane_of(sample); }

  static CN_INLINE const Affine<V>& at(const Real* parameters, int64_t column) {
    return *reinterpret_cast<const Affine<V>*>(parameters + kNumbersPerColumn * column);
  }

  [[gnu::flatten]] static void moments(const Block& block, const View& input, Moments* sums) {
    for (int64_t r = 0; r < block.channels; ++r) {
      sums[r] = Loops::moments_of(block, Operand(input, block, r, kAhead));
    }
  }

  [[gnu::flatten]] static void forward(const Block& block, const Centring<PerRow<Real>>& maps,
                                       const Real* parameters, const View& input,
                                       const View& output) {
    const bool streams = block.streams;
    for (int64_t r = 0; r < block.channels; ++r) {
      const Operand x(input, block, r, {}), y(output, block, r, kAhead);
      Centring<V> map = broadcast<V>(get_lane<Real>(maps, r));
      Loops::for_each_pack(block, [&](int64_t, int64_t column, auto count) CN_INLINE_LAMBDA {
        Vec2<V> z = whiten(map, x.load(0, column, count));
        y.store(0, column, count, evaluate(at(parameters, column), z), streams);
      });
    }
    if (streams) Operand::end_streaming();
  }

  // Summing the lanes adds at most four roundings, so a short row can stay in float32 to its end.
  template <class Add>
  static CN_INLINE void sum_along_row(const Block& block, AffineGradients& result, Add add) {
    if (block.width > (kTermsPerFlush - 4) * kPack) {
      result = Loops::template sum_in_short_runs<AffineGradientsOf>(block, add);
      return;
    }
    AffineGradientsOf<V> sums{};
    const auto add_to_sums = [&](int64_t row, int64_t column, auto count)
                                 CN_INLINE_LAMBDA { add(sums, row, column, count); };
    Loops::for_each_pack(block, add_to_sums);
    const AffineGradientsOf<Real> total = sum_lanes(sums);
    result = {cast<double>(total.weight), cast<double>(total.bias)};
  }

  template <bool kOfRows, bool kOfColumns>
  [[gnu::flatten]] static void sums(const Block& block, const Centring<PerRow<Real>>& maps,
                                    const Real* parameters, const View& grad_output,
                                    const View& input, AffineGradients* of_rows,
                                    double* of_columns) {
    const int64_t packs = kOfColumns ? ceil_div(block.width, kPack) : 0;
    AffineGradientsOf<V> recent[kOfColumns ? kMaxRowPiece / kPack : 1];
    std::fill_n(recent, packs, AffineGradientsOf<V>{});
    for (int64_t r = 0; r < block.channels; ++r) {
      const Operand gradient(grad_output, block, r, kAhead), x(input, block, r, kAhead);
      Centring<V> map = broadcast<V>(get_lane<Real>(maps, r));
      // Idle lanes have a gradient of zero, and need a sample that keeps the products finite.
      Vec2<V> padding = broadcast<V>(x.front());
      const auto add = [&](auto& along, int64_t, int64_t column, auto count) CN_INLINE_LAMBDA {
        Vec2<V> g = gradient.load(0, column, count);
        Vec2<V> z = whiten(map, x.load_padded(0, column, count, padding));
        if (kOfRows) accumulate(along, through_weight(at(parameters, column).matrix, g), z);
        if (kOfColumns) accumulate(recent[uint64_t(column) / kPack], g, z);
      };
      AffineGradients unwanted;
      sum_along_row(block, kOfRows ? of_rows[r] : unwanted, add);
    }
    auto* const table = reinterpret_cast<AffineGradientsOf<Wide>*>(of_columns);
    for (int64_t pack = 0; pack < packs; ++pack)
      table[pack] = merge(table[pack], widen(recent[pack]));
  }

  static void gradient_sums(const Block& block, const Centring<PerRow<Real>>& maps,
                            const Real* parameters, const View& g, const View& x,
                            AffineGradients* of_rows, double* of_columns) {
    const auto pass = !of_columns ? sums<true, false>
                      : of_rows   ? sums<true, true>
                                  : sums<false, true>;
    pass(block, maps, parameters, g, x, of_rows, of_columns);
  }

  [[gnu::flatten]] static void backward(const Block& block,
                                        const RowBackwardMap<PerRow<Real>>& maps,
                                        const Real* parameters, const View& grad_output,
                                        const View& input, const View& grad_input) {
    const bool streams = block.streams;
    for (int64_t r = 0; r < block.channels; ++r) {
      const Operand g(grad_output, block, r, {}), x(input, block, r, {});
      const Operand dx(grad_input, block, r, kAhead);
      RowBackwardMap<V> map = broadcast<V>(get_lane<Real>(maps, r));
      Loops::for_each_pack(block, [&](int64_t, int64_t column, auto count) CN_INLINE_LAMBDA {
        dx.store(0, column, count,
                 backward_sample(map, at(parameters, column).matrix, g.load(0, column, count),
                                 x.load(0, column, count)),
                 streams);
      });
    }
    if (streams) Operand::end_streaming();
  }
};

}  // namespace complexnorm::cpu
