// Moves packs of complex samples between memory and lanes, for each dtype and packing.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "core/dtype.h"
#include "core/mat2.h"
#include "core/view.h"
#include "cpu/passes.h"
#include "cpu/simd/lanes.h"

namespace complexnorm::cpu {

// Stands in for the count of samples when a pack is full.
struct Whole {};

// Converts one vector of scalars from and to the dtype it is stored in.
template <class Isa, class Stored>
struct Codec {
  static constexpr bool kIsShort = sizeof(Stored) == 2;
  using Real = std::conditional_t<kIsShort, float, Stored>;
  using V = Lanes<Isa, Real>;
  using Raw = std::conditional_t<kIsShort, typename Isa::Shorts, typename V::Native>;
  static constexpr size_t kBytes = sizeof(Raw);

  static CN_INLINE V load(const Stored* from, Whole) {
    Raw raw;
    memcpy(&raw, from, sizeof raw);
    return decode(raw);
  }

  static CN_INLINE V load(const Stored* from, int count) {
    return decode(Isa::template load_first<Raw>(from, count));
  }

  static CN_INLINE void store(Stored* to, V x, Whole, bool streams) {
    const Raw raw = encode(x);
    if (streams && reinterpret_cast<uintptr_t>(to) % kBytes == 0) return Isa::stream(to, raw);
    memcpy(to, &raw, sizeof raw);
  }

  static CN_INLINE void store(Stored* to, V x, int count, bool) {
    Isa::store_first(to, encode(x), count);
  }

 private:
  static CN_INLINE V decode(Raw raw) {
    if constexpr (std::is_same_v<Stored, Float16>) {
      return {Isa::decode_float16(raw)};
    } else if constexpr (std::is_same_v<Stored, BFloat16>) {
      return {bit_cast<typename Isa::Floats>(Isa::to_words(raw) << 16)};
    } else {
      return {raw};
    }
  }

  static CN_INLINE Raw encode(V x) {
    if constexpr (std::is_same_v<Stored, Float16>) {
      return Isa::encode_float16(x.v);
    } else if constexpr (std::is_same_v<Stored, BFloat16>) {
      using Words = typename Isa::Words;
      return Isa::to_shorts(x.v == x.v ? round_off<16>(bit_cast<Words>(x.v))
                                       : Words{} + kBFloat16NaN);
    } else {
      return x.v;
    }
  }
};

// Deinterleaves (re, im) pairs, and interleaves them again. Shuffles that stay within 16 bytes are
// the cheap ones on every instruction set, so the samples of a pack are left in the order that
// those produce.
template <class V>
struct Pairs {
  static constexpr int kLanesIn16Bytes = 16 / sizeof(typename V::Scalar),
                       kHalf = kLanesIn16Bytes / 2;

  static CN_INLINE constexpr int sample_of(int lane) {
    return lane % kLanesIn16Bytes / kHalf * (V::kCount / 2) + lane / kLanesIn16Bytes * kHalf +
           lane % kHalf;
  }

  static CN_INLINE constexpr int lane_of(int sample) {
    return sample % (V::kCount / 2) / kHalf * kLanesIn16Bytes + sample / (V::kCount / 2) * kHalf +
           sample % kHalf;
  }

  static CN_INLINE Vec2<V> deinterleave(V first, V second) {
    return {shuffle<deinterleaved, 0>(first, second), shuffle<deinterleaved, 1>(first, second)};
  }

  template <int kVector>
  static CN_INLINE V interleave(const Vec2<V>& x) {
    return shuffle<interleaved, kVector>(x.re, x.im);
  }

 private:
  static CN_INLINE constexpr int deinterleaved(int part, int lane) {
    return 2 * sample_of(lane) + part;
  }

  static CN_INLINE constexpr int interleaved(int vector, int lane) {
    return lane % 2 * V::kCount + lane_of((vector * V::kCount + lane) / 2);
  }
};

// How far from a load or a store lies the memory that it prefetches.
struct Lookahead {
  int64_t rows, columns;
};

// One operand of a block.
template <class Isa, class Stored, bool kInterleaved>
class Operand {
  using Scalars = Codec<Isa, Stored>;

 public:
  using Real = typename Scalars::Real;
  using V = typename Scalars::V;
  using Wide = decltype(widen(V{}));
  static constexpr int kPack = V::kCount;
  static constexpr int kStep = kInterleaved ? 2 : 1;  // scalars from one sample to the next
  static constexpr bool kIs16Bit = Scalars::kIsShort;

  // The hardware's prefetchers stop at every page and row. On Zen 3, asking 2 KiB ahead saves a
  // fifth of the time on data that is not in cache; 1 KiB and 4 KiB both save a little less. On
  // Zen 5 it saves up to half with short planes, and costs a tenth on data that is in cache.
  static constexpr int64_t kSamplesAhead = 2048 / sizeof(Stored) / (kInterleaved ? 2 : 1);

  // For the block's first channel. Without a lookahead there is no prefetching.
  CN_INLINE Operand(const View& view, const Block& block, Lookahead ahead)
      : stride_(view.outer_stride * block.row_step),
        channel_stride_(view.channel_stride),
        bytes_ahead_((ahead.rows * stride_ + ahead.columns * kStep) * sizeof(Stored)) {
    const int64_t origin = block.batch * view.batch_stride + block.first_row * view.outer_stride +
                           block.first_channel * view.channel_stride + block.first_inner * kStep;
    re_ = static_cast<Stored*>(view.re) + origin;
    im_ = static_cast<Stored*>(view.im) + origin;
  }

  // The result must not be declared const, or GCC copies it through memory (core/pointwise.h).
  CN_INLINE Operand of_channel(int64_t channel) const {
    Operand moved = *this;
    moved.re_ += channel * channel_stride_;
    moved.im_ += channel * channel_stride_;
    return moved;
  }

  static CN_INLINE void end_streaming() { Isa::end_streaming(); }

  // How many samples of the row lie before its first vector boundary.
  CN_INLINE int samples_before_boundary(int64_t row) const {
    return -reinterpret_cast<uintptr_t>(re_ + row * stride_) % Scalars::kBytes /
           (kStep * sizeof(Stored));
  }

  static CN_INLINE constexpr int lane_of(int sample) {
    return kInterleaved ? Pairs<V>::lane_of(sample) : sample;
  }

  static CN_INLINE constexpr int sample_of(int lane) {
    return kInterleaved ? Pairs<V>::sample_of(lane) : lane;
  }

  // `count` is Whole or an int. Lanes past it are zero.
  template <class Count>
  CN_INLINE Vec2<V> load(int64_t row, int64_t column, Count count) const {
    const int64_t at = row * stride_ + column * kStep;
    prefetch(at);
    if constexpr (kInterleaved) {
      return Pairs<V>::deinterleave(Scalars::load(re_ + at, in_first(count)),
                                    Scalars::load(re_ + at + kPack, in_second(count)));
    } else {
      return {Scalars::load(re_ + at, count), Scalars::load(im_ + at, count)};
    }
  }

  CN_INLINE Vec2<V> load_padded(int64_t row, int64_t column, Whole, const Vec2<V>&) const {
    return load(row, column, Whole{});
  }

  CN_INLINE Vec2<V> load_padded(int64_t row, int64_t column, int count,
                                const Vec2<V>& padding) const {
    V present = V(Real(count)) - sample_indices(std::make_integer_sequence<int, kPack>{});
    Vec2<V> x = load(row, column, count);
    return {if_positive(present, x.re, padding.re), if_positive(present, x.im, padding.im)};
  }

  CN_INLINE Vec2<Real> sample(int64_t row, int64_t column) const {
    const int64_t at = row * stride_ + column * kStep;
    return {Real(to_double(re_[at])), Real(to_double(im_[at]))};
  }

  CN_INLINE Vec2<Real> front() const { return sample(0, 0); }

  // Lanes past `kCount` are zero.
  template <int kCount>
  static CN_INLINE V load_numbers(const Real* from) {
    if constexpr (kCount >= kPack) {
      return Codec<Isa, Real>::load(from, Whole{});
    } else {
      return Codec<Isa, Real>::load(from, kCount);
    }
  }

  template <class Count>
  CN_INLINE void store(int64_t row, int64_t column, Count count, const Vec2<V>& x,
                       bool streams) const {
    const int64_t at = row * stride_ + column * kStep;
    if (!streams) prefetch(at);
    if constexpr (kInterleaved) {
      Scalars::store(re_ + at, Pairs<V>::template interleave<0>(x), in_first(count), streams);
      Scalars::store(re_ + at + kPack, Pairs<V>::template interleave<1>(x), in_second(count),
                     streams);
    } else {
      Scalars::store(re_ + at, x.re, count, streams);
      Scalars::store(im_ + at, x.im, count, streams);
    }
  }

 private:
  static constexpr int kCacheLine = 64;

  // In integers, since the address may lie past the tensor. A prefetch cannot fault.
  CN_INLINE void prefetch(int64_t at) const {
    if (bytes_ahead_ == 0) return;
    // GCC takes a function that only prefetches to have no effect, and deletes the calls of it.
    const auto fetch = [&](const Stored* vector) CN_INLINE_LAMBDA {
      __builtin_prefetch(
          reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(vector) + bytes_ahead_));
    };
    fetch(re_ + at);
    if constexpr (!kInterleaved) {
      fetch(im_ + at);
    } else if constexpr (kPack * sizeof(Stored) == kCacheLine) {
      fetch(re_ + at + kPack);
    }
  }

  // Scalars in each of the two vectors of an interleaved pack.
  static CN_INLINE Whole in_first(Whole) { return {}; }
  static CN_INLINE Whole in_second(Whole) { return {}; }
  static CN_INLINE int in_first(int count) { return std::min(2 * count, kPack); }
  static CN_INLINE int in_second(int count) { return std::max(2 * count - kPack, 0); }

  template <int... kLane>
  static CN_INLINE V sample_indices(std::integer_sequence<int, kLane...>) {
    return {typename V::Native{Real(sample_of(kLane))...}};
  }

  Stored* re_ = nullptr;
  Stored* im_ = nullptr;
  int64_t stride_, channel_stride_, bytes_ahead_;
};

}  // namespace complexnorm::cpu
