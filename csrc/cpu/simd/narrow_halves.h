// An operand in columns order for rows that hold a run of 2 or 4 real parts, and then one of
// imaginary parts. One row would leave most lanes idle. So the tiling folds rows into whole packs,
// and two adjacent vectors are unzipped into the parts:
//
//   memory  |a0 b0 A0 B0 a1 b1 A1 B1|a2 b2 A2 B2 a3 b3 A3 B3|
//   re      |a0 b0 a1 b1 a2 b2 a3 b3|        im  |A0 B0 A1 B1 A2 B2 A3 B3|
#pragma once

#include <cstdint>

#include "cpu/simd/operand.h"

namespace complexnorm::cpu {

template <class Isa, class Stored>
class NarrowHalves : public Operand<Isa, Stored, false> {
  using Base = Operand<Isa, Stored, false>;

 public:
  using Base::load;
  using Base::store;
  using typename Base::V;

  // The rows that are left over, and those of a wave of fewer channels, are not folded.
  CN_INLINE NarrowHalves(const View& view, const Block& block, Lookahead ahead)
      : Base(is_folded(block) ? as_adjacent_vectors(view) : view, block, ahead),
        run_(is_folded(block) ? view.outer_stride / 2 : 0) {}

  CN_INLINE Vec2<V> load(int64_t row, int64_t column, Whole) const {
    Vec2<V> x = Base::load(row, 2 * column, Whole{});
    return run_ == 0 ? x : run_ == 2 ? both<unzipped<2>>(x) : both<unzipped<4>>(x);
  }

  CN_INLINE void store(int64_t row, int64_t column, Whole, const Vec2<V>& x, bool streams) const {
    Vec2<V> vectors = run_ == 0 ? x : run_ == 2 ? both<zipped<2>>(x) : both<zipped<4>>(x);
    Base::store(row, 2 * column, Whole{}, vectors, streams);
  }

 private:
  static CN_INLINE bool is_folded(const Block& block) {
    return block.width > block.channels * block.inner;
  }

  static CN_INLINE View as_adjacent_vectors(View view) {
    view.im = static_cast<Stored*>(view.re) + Base::kPack;
    return view;
  }

  template <int (*kSource)(int, int)>
  static CN_INLINE Vec2<V> both(const Vec2<V>& x) {
    return {shuffle<kSource, 0>(x.re, x.im), shuffle<kSource, 1>(x.re, x.im)};
  }

  template <int kRun>
  static CN_INLINE constexpr int unzipped(int part, int lane) {
    return (2 * (lane / kRun) + part) * kRun + lane % kRun;
  }

  template <int kRun>
  static CN_INLINE constexpr int zipped(int vector, int lane) {
    const int scalar = vector * Base::kPack + lane;
    return scalar / kRun % 2 * Base::kPack + scalar / (2 * kRun) * kRun + scalar % kRun;
  }

  int64_t run_;  // or 0 if the block is not folded, and so has at most one pack
};

}  // namespace complexnorm::cpu
