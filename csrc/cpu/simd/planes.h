// The four passes in planes order: one channel at a time, with its coefficients in registers.
#pragma once

#include <algorithm>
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

  // What lies ahead of a plane is the next channel's, whose turn comes soon.
  static CN_INLINE Operand operand(const View& view, const Block& block) {
    return {view, block, {0, Operand::kSamplesAhead}};
  }

  // Calls visit(column, count).
  template <class Visit>
  static CN_INLINE void for_each_pack_between(int64_t begin, int64_t end, Visit visit) {
    int64_t column = begin;
    for (; column + kPack <= end; column += kPack) visit(column, Whole{});
    if (column < end) visit(column, int(end - column));
  }

  template <class Visit>
  static CN_INLINE void for_each_pack(const Block& block, Visit visit) {
    const int64_t rows = block.rows, width = block.width;
    for (int64_t row = 0; row < rows; ++row) {
      for_each_pack_between(0, width, [&](int64_t column, auto count) CN_INLINE_LAMBDA {
        visit(row, column, count);
      });
    }
  }

  // Calls visit(row, channel) in the order of memory.
  template <class Visit>
  static CN_INLINE void for_each_plane(const Block& block, Visit visit) {
    const int64_t rows = block.rows, channels = block.channels;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t c = 0; c < channels; ++c) visit(row, c);
    }
  }

  // Lays the packs of a long plane on the vector boundaries of `output`. Streaming needs that, and
  // an ordinary store is spared crossing a cache line.
  template <class Visit>
  static CN_INLINE void for_each_aligned_pack(int64_t row, int64_t width, const Operand& output,
                                              Visit visit) {
    const int head = width >= 8 * kPack ? output.samples_before_boundary(row) : 0;
    if (head) visit(0, head);
    for_each_pack_between(head, width, visit);
  }

  // Calls add(sums, row, column, count) on every pack, and moves the sums to float64 before their
  // rounding errors pile up.
  template <template <class> class Sums, class Add>
  static CN_INLINE Sums<double> sum_in_short_runs(const Block& block, Add add) {
    Sums<Wide> total{};
    Sums<V> recent{};
    int terms = 0;
    for_each_pack(block, [&](int64_t row, int64_t column, auto count) CN_INLINE_LAMBDA {
      add(recent, row, column, count);
      if (++terms < kTermsPerFlush) return;
      total = merge(total, widen(recent));
      recent = Sums<V>{};
      terms = 0;
    });
    return sum_lanes(merge(total, widen(recent)));
  }

  // The mean of eight samples from all over the block, so that taking out the block's mean cancels
  // little. As an offset from the first, it is exact in a constant channel.
  static CN_INLINE Vec2<Real> central_pivot(const Block& block, const Operand& x) {
    Vec2<Real> sum{};
    for (int i = 1; i < 8; ++i) {
      sum = sum + (x.sample(block.rows * i / 8, block.width * i / 8) - x.front());
    }
    return x.front() + Real(0.125) * sum;
  }

  static CN_INLINE Moments moments_of(const Block& block, const Operand& x) {
    const Vec2<Real> front = x.front();
    const double count = block.rows * block.width;
    if constexpr (std::is_same_v<Real, float>) {
      // A short block of float32 would not repay its pivot and its test.
      if (Operand::kIs16Bit || count >= 32 * kPack) {
        const Vec2<Real> centre = Operand::kIs16Bit ? front : central_pivot(block, x);
        Vec2<V> pivot = broadcast<V>(centre);
        const OffsetSums<double> sums = sum_in_short_runs<OffsetSums>(
            block,
            [&](OffsetSums<V>& recent, int64_t row, int64_t column, auto count) CN_INLINE_LAMBDA {
              accumulate(recent, x.load_padded(row, column, count, pivot) - pivot);
            });
        const Moments moments = to_moments(sums, cast<double>(centre), count);
        if (is_accurate_in_float32(sums, moments, Operand::kIs16Bit)) return moments;
      }
    }
    Vec2<V> padding = broadcast<V>(front);  // which adds nothing to the sums
    Vec2<Wide> pivot = widen(padding);
    OffsetSums<Wide> sums{};
    for_each_pack(block, [&](int64_t row, int64_t column, auto count) CN_INLINE_LAMBDA {
      accumulate(sums, widen(x.load_padded(row, column, count, padding)) - pivot);
    });
    return to_moments(sum_lanes(sums), cast<double>(front), count);
  }

  [[gnu::flatten]] static void moments(const Block& block, const View& input, Moments* totals) {
    Operand inputs = operand(input, block);
    for (int64_t c = 0; c < block.channels; ++c) {
      totals[c] = merge(totals[c], moments_of(block, inputs.of_channel(c)));
    }
  }

  template <bool kActivated>
  [[gnu::flatten]] static void forward(const Block& block, const ForwardMap<Real>* maps,
                                       const View& input, const View& output) {
    const int64_t width = block.width;
    const bool streams = block.streams;
    Operand inputs = operand(input, block), outputs = operand(output, block);
    for_each_plane(block, [&](int64_t row, int64_t c) CN_INLINE_LAMBDA {
      Operand x = inputs.of_channel(c), y = outputs.of_channel(c);
      ForwardMap<V> map = broadcast<V>(maps[c]);
      const auto apply = [&](int64_t column, auto count) CN_INLINE_LAMBDA {
        y.store(row, column, count, forward_sample<kActivated>(map, x.load(row, column, count)),
                streams);
      };
      for_each_aligned_pack(row, width, y, apply);
    });
    if (streams) Operand::end_streaming();
  }

  template <Saved kSaved>
  [[gnu::flatten]] static void gradient_sums(const Block& block, const BackwardMap<Real>* maps,
                                             const View& grad_output, const View& saved,
                                             GradientSums<double>* totals) {
    Operand gradients = operand(grad_output, block);
    Operand samples = operand(kSaved == Saved::kNothing ? grad_output : saved, block);
    for (int64_t c = 0; c < block.channels; ++c) {
      Operand g = gradients.of_channel(c), s = samples.of_channel(c);
      Recovery<V> recovery = broadcast<V>(maps[c].recovery);
      // Idle lanes have a gradient of zero, and need a sample that keeps the products finite.
      Vec2<V> padding = broadcast<V>(s.front());
      const GradientSums<double> sums = sum_in_short_runs<GradientSums>(
          block,
          [&](GradientSums<V>& recent, int64_t row, int64_t column, auto count) CN_INLINE_LAMBDA {
            accumulate<kSaved>(recent, recovery, g.load(row, column, count),
                               s.load_padded(row, column, count, padding));
          });
      totals[c] = merge(totals[c], sums);
    }
  }

  template <Saved kSaved>
  [[gnu::flatten]] static void backward(const Block& block, const BackwardMap<Real>* maps,
                                        const View& grad_output, const View& saved,
                                        const View& grad_input) {
    const int64_t width = block.width;
    const bool streams = block.streams;
    Operand gradients = operand(grad_output, block), outputs = operand(grad_input, block);
    Operand samples = operand(kSaved == Saved::kNothing ? grad_output : saved, block);
    for_each_plane(block, [&](int64_t row, int64_t c) CN_INLINE_LAMBDA {
      Operand g = gradients.of_channel(c), s = samples.of_channel(c), dx = outputs.of_channel(c);
      BackwardMap<V> map = broadcast<V>(maps[c]);
      const auto apply = [&](int64_t column, auto count) CN_INLINE_LAMBDA {
        dx.store(
            row, column, count,
            backward_sample<kSaved>(map, g.load(row, column, count), s.load(row, column, count)),
            streams);
      };
      for_each_aligned_pack(row, width, dx, apply);
    });
    if (streams) Operand::end_streaming();
  }
};

}  // namespace complexnorm::cpu
