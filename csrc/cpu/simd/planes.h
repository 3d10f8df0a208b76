// The four passes in planes order: one channel per block, with its coefficients in registers.
#pragma once

#include <cstdint>

#include "core/moments.h"
#include "core/pointwise.h"
#include "cpu/passes.h"
#include "cpu/simd/operand.h"

namespace complexnorm::cpu {

template <class Operand>
struct Planes {
  using Real = typename Operand::Real;
  using V = typename Operand::V;
  using Wide = typename Operand::Wide;
  static constexpr int kPack = Operand::kPack;

  static CN_INLINE Operand operand(const View& view, const Block& block) {
    constexpr int64_t kAhead = Operand::kSamplesAhead;
    return {
        view, block,
        block.width < kAhead ? Lookahead{ceil_div(kAhead, block.width), 0} : Lookahead{0, kAhead}};
  }

  template <class Visit>
  static CN_INLINE void for_each_pack(const Block& block, Visit visit) {
    const int64_t rows = block.rows, whole = block.width / kPack * kPack;
    const int rest = block.width % kPack;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < whole; column += kPack) visit(row, column, Whole{});
      if (rest) visit(row, whole, rest);
    }
  }

  [[gnu::flatten]] static void moments(const Block& block, const View& input, Moments* total) {
    const Operand x = operand(input, block);
    const Vec2<Real> front = x.front();
    Vec2<V> padding = broadcast<V>(front);  // which adds nothing to the sums
    Vec2<Wide> pivot = widen(padding);
    OffsetSums<Wide> sums{};
    for_each_pack(block, [&](int64_t row, int64_t column, auto count) {
      accumulate(sums, widen(x.load_padded(row, column, count, padding)) - pivot);
    });
    const double count = block.rows * block.width;
    *total = merge(*total, to_moments(sum_lanes(sums), cast<double>(front), count));
  }

  template <bool kActivated>
  [[gnu::flatten]] static void forward(const Block& block, const ForwardMap<Real>* channel,
                                       const View& input, const View& output) {
    const Operand x = operand(input, block), y = operand(output, block);
    ForwardMap<V> map = broadcast<V>(*channel);
    for_each_pack(block, [&](int64_t row, int64_t column, auto count) {
      y.store(row, column, count, forward_sample<kActivated>(map, x.load(row, column, count)));
    });
  }

  template <Saved kSaved>
  [[gnu::flatten]] static void gradient_sums(const Block& block, const BackwardMap<Real>* channel,
                                             const View& grad_output, const View& saved,
                                             GradientSums<double>* total) {
    const Operand g = operand(grad_output, block),
                  s = operand(kSaved == Saved::kNothing ? grad_output : saved, block);
    Recovery<V> recovery = broadcast<V>(channel->recovery);
    // Idle lanes have a gradient of zero, and need a sample that keeps the products finite.
    Vec2<V> padding = broadcast<V>(s.front());
    GradientSums<Wide> sums{};
    GradientSums<V> recent{};
    int terms = 0;
    const auto flush = [&] {
      sums = merge(sums, widen(recent));
      recent = GradientSums<V>{};
      terms = 0;
    };
    for_each_pack(block, [&](int64_t row, int64_t column, auto count) {
      accumulate<kSaved>(recent, recovery, g.load(row, column, count),
                         s.load_padded(row, column, count, padding));
      if (++terms == kTermsPerFlush) flush();
    });
    flush();
    *total = merge(*total, sum_lanes(sums));
  }

  template <Saved kSaved>
  [[gnu::flatten]] static void backward(const Block& block, const BackwardMap<Real>* channel,
                                        const View& grad_output, const View& saved,
                                        const View& grad_input) {
    const Operand g = operand(grad_output, block),
                  s = operand(kSaved == Saved::kNothing ? grad_output : saved, block);
    const Operand dx = operand(grad_input, block);
    BackwardMap<V> map = broadcast<V>(*channel);
    for_each_pack(block, [&](int64_t row, int64_t column, auto count) {
      dx.store(
          row, column, count,
          backward_sample<kSaved>(map, g.load(row, column, count), s.load(row, column, count)));
    });
  }
};

}  // namespace complexnorm::cpu
