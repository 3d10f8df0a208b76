// The passes over rows, with the row's map in registers. In `Rows` the parameters come from a table
// for each pack, and in `RowsOfPlanes` they are folded into the map for each run.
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
  static CN_INLINE Lookahead ahead(const RowBlock& rows, const View& view) {
    if (rows.is_piece_of_run) return {0, rows.width};
    if (rows.runs == 1 || view.outer_stride == 0) return {0, Operand::kSamplesAhead};
    return {ceil_div(Operand::kSamplesAhead * Operand::kStep, view.outer_stride), 0};
  }

  // For what the reduce phase has just read. That is still in cache, unless the rows are long.
  static CN_INLINE Lookahead ahead_again(const RowBlock& rows) {
    return {0, rows.is_piece_of_run ? rows.width : 0};
  }

  // To the loops of planes order, a row is a channel and a run is a plane.
  static CN_INLINE Block as_planes(const RowBlock& b) {
    return {b.group, b.first_run, b.first_entry, b.first_column, b.runs, 1,
            b.width, 1,           b.entries,     b.streams};
  }

  static int lane_of(int sample) { return Operand::lane_of(sample); }

  static CN_INLINE const Affine<V>& at(const Real* parameters, int64_t column) {
    return *reinterpret_cast<const Affine<V>*>(parameters + kNumbersPerColumn * column);
  }

  static CN_INLINE V slope_at(const Real* slopes, int64_t column) {
    return *reinterpret_cast<const V*>(slopes + column);
  }

  static void fill(Real value, int64_t columns, Real* table) {
    for (int64_t column = 0; column < columns; column += kPack) {
      *reinterpret_cast<V*>(table + kNumbersPerColumn * column) = V(value);
    }
  }

  static int64_t copy(const float* values, int64_t stride, int64_t columns, Real* table) {
    if constexpr (std::is_same_v<Real, float>) {
      if (stride == 1) return copy_with_stride<1>(values, columns, table);
      if (stride == 2) return copy_with_stride<2>(values, columns, table);
      if (stride == 4) return copy_with_stride<4>(values, columns, table);
    }
    return 0;
  }

  [[gnu::flatten]] static void moments(const RowBlock& rows, const View& input, Moments* sums) {
    const Block block = as_planes(rows);
    Operand inputs(input, block, ahead(rows, input));
    for (int64_t r = 0; r < block.channels; ++r) {
      sums[r] = Loops::moments_of(block, inputs.of_channel(r));
    }
  }

  template <bool kActivated>
  [[gnu::flatten]] static void forward(const RowBlock& rows, const Centring<PerRow<Real>>& maps,
                                       const Real* parameters, const View& input,
                                       const View& output) {
    const Block block = as_planes(rows);
    Operand inputs(input, block, ahead_again(rows)), outputs(output, block, ahead(rows, input));
    const Real* const slopes = parameters + rows.slopes;
    const bool streams = block.streams;
    for (int64_t r = 0; r < block.channels; ++r) {
      Operand x = inputs.of_channel(r), y = outputs.of_channel(r);
      Centring<V> map = broadcast<V>(get_lane<Real>(maps, r));
      Loops::for_each_pack(block, [&](int64_t run, int64_t column, auto count) CN_INLINE_LAMBDA {
        Vec2<V> result = evaluate(at(parameters, column), whiten(map, x.load(run, column, count)));
        if (kActivated) result = leak(result, slope_at(slopes, column));
        y.store(run, column, count, result, streams);
      });
    }
    if (streams) Operand::end_streaming();
  }

  // Summing the lanes adds at most four roundings, so a short row can stay in float32 to its end.
  template <class Add>
  static CN_INLINE AffineGradients sum_over(const Block& block, Add add) {
    if (block.rows * ceil_div(block.width, kPack) > kTermsPerFlush - 4) {
      return Loops::template sum_in_short_runs<AffineGradientsOf>(block, add);
    }
    AffineGradientsOf<V> sums{};
    const auto add_to_sums = [&](int64_t run, int64_t column, auto count)
                                 CN_INLINE_LAMBDA { add(sums, run, column, count); };
    Loops::for_each_pack(block, add_to_sums);
    const AffineGradientsOf<Real> total = sum_lanes(sums);
    return {cast<double>(total.weight), cast<double>(total.bias)};
  }

  template <bool kOfRows, bool kOfColumns, bool kActivated = false>
  [[gnu::flatten]] static void sums(const RowBlock& rows, const Centring<PerRow<Real>>& maps,
                                    const Real* parameters, const View& grad_output,
                                    const View& input, AffineGradients* of_rows,
                                    double* of_columns) {
    Block block = as_planes(rows);
    const Lookahead lookahead = ahead(rows, input);
    const int64_t packs = kOfColumns ? ceil_div(block.width, kPack) : 0;
    AffineGradientsOf<V> recent[kOfColumns ? kMaxRowPiece / kPack : 1];
    V recent_slopes[kActivated ? kMaxRowPiece / kPack : 1];
    const Real* const slopes = parameters + rows.slopes;
    const auto clear_recent = [&] {
      clear(recent, packs);
      if (kActivated) clear(recent_slopes, packs);
    };
    clear_recent();
    const auto flush = [&] {
      if (!of_columns) return;
      auto* const table = reinterpret_cast<AffineGradientsOf<Wide>*>(of_columns);
      for (int64_t pack = 0; pack < packs; ++pack) {
        table[pack] = merge(table[pack], widen(recent[pack]));
      }
      auto* const of_slopes = reinterpret_cast<Wide*>(of_columns + rows.slopes);
      for (int64_t pack = 0; kActivated && pack < packs; ++pack) {
        of_slopes[pack] = of_slopes[pack] + widen(recent_slopes[pack]);
      }
    };
    // Each run adds one term to every column's sum, so the runs go in stretches between flushes.
    int64_t terms = 0;
    for (int64_t done = 0; done < rows.runs; done += kTermsPerFlush) {
      block.first_row = done;
      block.rows = std::min<int64_t>(kTermsPerFlush, rows.runs - done);
      Operand gradients(grad_output, block, lookahead), inputs(input, block, lookahead);
      for (int64_t r = 0; r < block.channels; ++r) {
        if ((terms += block.rows) > kTermsPerFlush) {
          flush();
          clear_recent();
          terms = block.rows;
        }
        Operand gradient = gradients.of_channel(r), x = inputs.of_channel(r);
        Centring<V> map = broadcast<V>(get_lane<Real>(maps, r));
        // Idle lanes have a gradient of zero, and need a sample that keeps the products finite.
        Vec2<V> padding = broadcast<V>(x.front());
        const auto add = [&](auto& along, int64_t run, int64_t column,
                             auto count) CN_INLINE_LAMBDA {
          Vec2<V> g = gradient.load(run, column, count);
          Vec2<V> z = whiten(map, x.load_padded(run, column, count, padding));
          if (kActivated) {
            Vec2<V> before = evaluate(at(parameters, column), z);
            V& of_slope = recent_slopes[uint64_t(column) / kPack];
            of_slope = plus_slope_gradient(of_slope, before, g);
            g = leak_gradient(before, g, slope_at(slopes, column));
          }
          if (kOfRows) accumulate(along, through_weight(at(parameters, column).matrix, g), z);
          if (kOfColumns) accumulate(recent[uint64_t(column) / kPack], g, z);
        };
        const AffineGradients along = sum_over(block, add);
        if (kOfRows && of_rows) of_rows[r] = done == 0 ? along : merge(of_rows[r], along);
      }
    }
    flush();
  }

  static void gradient_sums(const RowBlock& rows, const Centring<PerRow<Real>>& maps,
                            const Real* parameters, const View& g, const View& x,
                            AffineGradients* of_rows, double* of_columns) {
    const auto pass = rows.slopes   ? sums<true, true, true>
                      : !of_columns ? sums<true, false>
                      : of_rows     ? sums<true, true>
                                    : sums<false, true>;
    pass(rows, maps, parameters, g, x, of_rows, of_columns);
  }

  template <bool kActivated>
  [[gnu::flatten]] static void backward(const RowBlock& rows,
                                        const Centring<PerRow<Real>>& centrings,
                                        const RowBackwardMap<PerRow<Real>>& maps,
                                        const Real* parameters, const View& grad_output,
                                        const View& input, const View& grad_input) {
    const Block block = as_planes(rows);
    Operand gradients(grad_output, block, ahead_again(rows)),
        inputs(input, block, ahead_again(rows));
    Operand outputs(grad_input, block, ahead(rows, input));
    const Real* const slopes = parameters + rows.slopes;
    const bool streams = block.streams;
    for (int64_t r = 0; r < block.channels; ++r) {
      Operand g = gradients.of_channel(r), x = inputs.of_channel(r), dx = outputs.of_channel(r);
      RowBackwardMap<V> map = broadcast<V>(get_lane<Real>(maps, r));
      Affine<V> to_white = broadcast<V>(get_lane<Real>(centrings.to_white, r));
      Loops::for_each_pack(block, [&](int64_t run, int64_t column, auto count) CN_INLINE_LAMBDA {
        Vec2<V> gradient = g.load(run, column, count), sample = x.load(run, column, count);
        if (kActivated) {
          Vec2<V> z = evaluate(to_white, centre(map.frame, sample));
          gradient = leak_gradient(evaluate(at(parameters, column), z), gradient,
                                   slope_at(slopes, column));
        }
        dx.store(run, column, count,
                 backward_sample(map, at(parameters, column).matrix, gradient, sample), streams);
      });
    }
    if (streams) Operand::end_streaming();
  }

 private:
  static CN_INLINE constexpr int in_order(int stride, int lane) { return stride * lane; }
  static CN_INLINE constexpr int as_samples(int stride, int lane) {
    return stride * Operand::sample_of(lane);
  }

  template <int kStride>
  static int64_t copy_with_stride(const float* values, int64_t columns, float* table) {
    int64_t column = 0;
    for (; column + kPack <= columns; column += kPack) {
      const auto load = [&](int vector) CN_INLINE_LAMBDA {
        typename V::Native v;
        memcpy(&v, values + kStride * column + vector * kPack, sizeof v);
        return V(v);
      };
      V& result = *reinterpret_cast<V*>(table + kNumbersPerColumn * column);
      if constexpr (kStride == 4) {
        result = shuffle<as_samples, 2>(shuffle<in_order, 2>(load(0), load(1)),
                                        shuffle<in_order, 2>(load(2), load(3)));
      } else {
        result = shuffle<as_samples, kStride>(load(0), load(kStride - 1));
      }
    }
    return column;
  }
};

// Its tables have packs of one column, so they are arrays of Affine and of AffineGradients.
template <class Operand>
struct RowsOfPlanes {
  using Real = typename Operand::Real;
  using V = typename Operand::V;
  using Base = Rows<Operand>;
  using Loops = Planes<Operand>;
  static constexpr int kPack = 1;
  static constexpr auto moments = Base::moments;

  static int lane_of(int) { return 0; }

  static CN_INLINE const Affine<Real>& at(const Real* parameters, int64_t run) {
    return reinterpret_cast<const Affine<Real>*>(parameters)[run];
  }

  static void fill(Real value, int64_t columns, Real* table) {
    for (int64_t column = 0; column < columns; ++column) table[kNumbersPerColumn * column] = value;
  }

  static int64_t copy(const float*, int64_t, int64_t, Real*) { return 0; }

  // Backward calls this too, so that it finds the forward's signs bit for bit.
  static CN_INLINE ForwardMap<V> map_of_run(const RowBlock& rows, const Centring<V>& row,
                                            const Real* parameters, int64_t run) {
    Affine<V> affine = broadcast<V>(at(parameters, run));
    return {row.frame, compose(affine, row.to_white), parameters[rows.slopes + run]};
  }

  template <bool kActivated>
  [[gnu::flatten]] static void forward(const RowBlock& rows, const Centring<PerRow<Real>>& maps,
                                       const Real* parameters, const View& input,
                                       const View& output) {
    const Block block = Base::as_planes(rows);
    Operand inputs(input, block, {}), outputs(output, block, Base::ahead(rows, input));
    const bool streams = block.streams;
    for (int64_t r = 0; r < block.channels; ++r) {
      Operand x = inputs.of_channel(r), y = outputs.of_channel(r);
      Centring<V> row = broadcast<V>(get_lane<Real>(maps, r));
      for (int64_t run = 0; run < block.rows; ++run) {
        ForwardMap<V> map = map_of_run(rows, row, parameters, run);
        const auto apply = [&](int64_t column, auto count) CN_INLINE_LAMBDA {
          y.store(run, column, count, forward_sample<kActivated>(map, x.load(run, column, count)),
                  streams);
        };
        Loops::for_each_pack_between(0, block.width, apply);
      }
    }
    if (streams) Operand::end_streaming();
  }

  template <bool kActivated>
  [[gnu::flatten]] static void sums(const RowBlock& rows, const Centring<PerRow<Real>>& maps,
                                    const Real* parameters, const View& grad_output,
                                    const View& input, AffineGradients* of_rows,
                                    double* of_columns) {
    const Block block = Base::as_planes(rows);
    const Lookahead lookahead = Base::ahead(rows, input);
    Operand gradients(grad_output, block, lookahead), inputs(input, block, lookahead);
    Block one_run = block;
    one_run.rows = 1;
    auto* const of_channels = reinterpret_cast<AffineGradients*>(of_columns);
    for (int64_t r = 0; r < block.channels; ++r) {
      Operand g = gradients.of_channel(r), x = inputs.of_channel(r);
      Centring<V> map = broadcast<V>(get_lane<Real>(maps, r));
      Vec2<V> padding = broadcast<V>(x.front());
      AffineGradients along{};
      for (int64_t run = 0; run < block.rows; ++run) {
        ForwardMap<V> forward = map_of_run(rows, map, parameters, run);
        One<typename Operand::Wide> of_slope{};
        const AffineGradients cell = Base::sum_over(
            one_run, [&](auto& sums, int64_t, int64_t column, auto count) CN_INLINE_LAMBDA {
              Vec2<V> gradient = g.load(run, column, count);
              Vec2<V> centred = centre(map.frame, x.load_padded(run, column, count, padding));
              if (kActivated) {
                Vec2<V> before = evaluate(forward.affine, centred);
                of_slope.value = of_slope.value + widen(plus_slope_gradient(V{}, before, gradient));
                gradient = leak_gradient(before, gradient, forward.slope);
              }
              accumulate(sums, gradient, evaluate(map.to_white, centred));
            });
        if (of_channels) of_channels[run] = merge(of_channels[run], cell);
        if (kActivated && of_columns) of_columns[rows.slopes + run] += sum_lanes(of_slope).value;
        const Mat2<double> back = transpose(cast<double>(at(parameters, run).matrix));
        along = merge(along, {back * cell.weight, back * cell.bias});
      }
      if (of_rows) of_rows[r] = along;
    }
  }

  static void gradient_sums(const RowBlock& rows, const Centring<PerRow<Real>>& maps,
                            const Real* parameters, const View& g, const View& x,
                            AffineGradients* of_rows, double* of_columns) {
    (rows.slopes ? sums<true> : sums<false>)(rows, maps, parameters, g, x, of_rows, of_columns);
  }

  template <bool kActivated>
  [[gnu::flatten]] static void backward(const RowBlock& rows,
                                        const Centring<PerRow<Real>>& centrings,
                                        const RowBackwardMap<PerRow<Real>>& maps,
                                        const Real* parameters, const View& grad_output,
                                        const View& input, const View& grad_input) {
    const Block block = Base::as_planes(rows);
    Operand gradients(grad_output, block, {}), inputs(input, block, {});
    Operand outputs(grad_input, block, Base::ahead(rows, input));
    const bool streams = block.streams;
    for (int64_t r = 0; r < block.channels; ++r) {
      Operand g = gradients.of_channel(r), x = inputs.of_channel(r), dx = outputs.of_channel(r);
      RowBackwardMap<V> row = broadcast<V>(get_lane<Real>(maps, r));
      Centring<V> centring = broadcast<V>(get_lane<Real>(centrings, r));
      for (int64_t run = 0; run < block.rows; ++run) {
        ForwardMap<V> forward = map_of_run(rows, centring, parameters, run);
        Mat2<V> gain = row.from_gradient * transpose(broadcast<V>(at(parameters, run).matrix));
        const auto apply = [&](int64_t column, auto count) CN_INLINE_LAMBDA {
          Vec2<V> centred = centre(row.frame, x.load(run, column, count));
          Vec2<V> gradient = g.load(run, column, count);
          if (kActivated) {
            gradient = leak_gradient(evaluate(forward.affine, centred), gradient, forward.slope);
          }
          dx.store(run, column, count,
                   multiply_add(gain, gradient, evaluate(row.from_sample, centred)), streams);
        };
        Loops::for_each_pack_between(0, block.width, apply);
      }
    }
    if (streams) Operand::end_streaming();
  }
};

}  // namespace complexnorm::cpu
