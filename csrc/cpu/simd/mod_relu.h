// The two passes of modReLU, in both orders.
#pragma once

#include "core/mod_relu.h"
#include "cpu/passes.h"
#include "cpu/simd/columns.h"
#include "cpu/simd/planes.h"

namespace complexnorm::cpu {

template <class Operand>
struct ModRelu {
  using Real = typename Operand::Real;
  using V = typename Operand::V;
  using Wide = typename Operand::Wide;
  using InPlanes = Planes<Operand>;
  using InColumns = Columns<Operand>;

  // The operands of backward. An idle lane holds z = 0, which adds nothing to the sum.
  struct Backward {
    template <class Count>
    CN_INLINE void run(int64_t row, int64_t column, Count count, V bias, Wide& sum) const {
      ModReluGradients<V> gradients = mod_relu_gradients<Real>(
          g.load(row, column, count), x.load(row, column, count), bias, by_angle);
      if (stores) dx.store(row, column, count, gradients.input, streams);
      if (sums) sum = sum + widen(gradients.bias);
    }

    Operand g, x, dx;
    bool stores, streams, sums, by_angle;
  };

  [[gnu::flatten]] static void planes_forward(const Block& block, ModReluBiases biases,
                                              const View& input, const View& output) {
    Operand inputs = InPlanes::operand(input, block), outputs = InPlanes::operand(output, block);
    const bool streams = block.streams;
    InPlanes::for_each_plane(block, [&](int64_t row, int64_t c) CN_INLINE_LAMBDA {
      Operand x = inputs.of_channel(c), y = outputs.of_channel(c);
      V bias = Real(biases.values[c]);
      InPlanes::for_each_aligned_pack(
          row, block.width, y, [&](int64_t column, auto count) CN_INLINE_LAMBDA {
            y.store(row, column, count,
                    mod_relu<Real>(x.load(row, column, count), bias, biases.by_angle), streams);
          });
    });
    if (streams) Operand::end_streaming();
  }

  [[gnu::flatten]] static void planes_backward(const Block& block, ModReluBiases biases,
                                               const View& g, const View& x, const View& dx,
                                               double* sums) {
    for (int64_t c = 0; c < block.channels; ++c) {
      const auto operand = [&](const View& view) {
        return InPlanes::operand(view, block).of_channel(c);
      };
      const Backward pass{operand(g),    operand(x),      operand(dx ? dx : x), bool(dx),
                          block.streams, sums != nullptr, biases.by_angle};
      V bias = Real(biases.values[c]);
      One<Wide> sum{};
      for (int64_t row = 0; row < block.rows; ++row) {
        InPlanes::for_each_aligned_pack(row, block.width, pass.dx,
                                        [&](int64_t column, auto count) CN_INLINE_LAMBDA {
                                          pass.run(row, column, count, bias, sum.value);
                                        });
      }
      if (sums) sums[c] += sum_lanes(sum).value;
    }
    if (block.streams) Operand::end_streaming();
  }

  static CN_INLINE void spread(const Block& block, ModReluBiases biases, One<V>* table) {
    One<Real> rounded[kMaxColumns];
    for (int64_t c = 0; c < block.channels; ++c) rounded[c] = {Real(biases.values[c])};
    InColumns::spread(block, rounded, table);
  }

  [[gnu::flatten]] static void columns_forward(const Block& block, ModReluBiases biases,
                                               const View& input, const View& output) {
    Operand x = InColumns::operand(input, block, 1), y = InColumns::operand(output, block, 1);
    One<V> table[InColumns::kMaxPacks];
    spread(block, biases, table);
    const bool streams = block.streams;
    InColumns::for_each_strip(block, 1, [&](auto strip, auto count) {
      Vec2<V> z = x.load(strip.first_row, strip.column, count);
      y.store(strip.first_row, strip.column, count,
              mod_relu<Real>(z, table[strip.pack].value, biases.by_angle), streams);
    });
    if (streams) Operand::end_streaming();
  }

  [[gnu::flatten]] static void columns_backward(const Block& block, ModReluBiases biases,
                                                const View& g, const View& x, const View& dx,
                                                double* sums) {
    const auto operand = [&](const View& view) { return InColumns::operand(view, block, 1); };
    const Backward pass{operand(g),    operand(x),      operand(dx ? dx : x), bool(dx),
                        block.streams, sums != nullptr, biases.by_angle};
    One<V> table[InColumns::kMaxPacks];
    spread(block, biases, table);
    One<Wide> totals[InColumns::kMaxPacks] = {};
    InColumns::for_each_strip(block, 1, [&](auto strip, auto count) {
      pass.run(strip.first_row, strip.column, count, table[strip.pack].value,
               totals[strip.pack].value);
    });
    if (block.streams) Operand::end_streaming();
    if (!sums) return;
    InColumns::for_each_column(block, [&](int pack, int lane, int64_t channel) {
      sums[channel] += get_lane<double>(totals[pack], lane).value;
    });
  }
};

}  // namespace complexnorm::cpu
