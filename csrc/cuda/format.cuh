// How samples are stored, for each dtype, interleaved or split.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include "core/dtype.h"
#include "core/mat2.h"
#include "cuda/block.cuh"
#include "cuda/tiling.h"

namespace complexnorm::cuda {

CN_DEVICE float widen(Float16 x) { return __half2float(__half(__half_raw{x.bits})); }
CN_DEVICE float widen(BFloat16 x) { return to_float(x); }
CN_DEVICE float widen(float x) { return x; }
CN_DEVICE double widen(double x) { return x; }

template <class StoredType, bool kInterleaved>
struct Format {
  using Stored = StoredType;
  using Real = decltype(widen(Stored{}));
  static constexpr bool kIs16Bit = sizeof(Stored) == 2;
  static constexpr int kStep = kInterleaved ? 2 : 1;              // scalars from sample to sample
  static constexpr int kScalars = kVectorBytes / sizeof(Stored);  // in a vector
  static constexpr int kPack = kScalars / kStep;
  static constexpr int kVectors = 2 / kStep;  // in a pack

  // A pack stays as it was loaded until it is needed: any use makes the thread wait for the load.
  using Packed = Array<uint4, kVectors>;
  // A 16-bit sample is one word. As two numbers, it would take two registers.
  using Sample = std::conditional_t<sizeof(Stored) == 2, uint32_t, Vec2<Stored>>;
  using Samples = Array<Sample, kPack>;

  static CN_DEVICE Vec2<Real> decode(const Sample& sample) {
    if constexpr (std::is_same_v<Stored, BFloat16>) {  // one instruction fewer than by `widen`
      return {bit_cast<float>(sample << 16), bit_cast<float>(sample & 0xffff0000)};
    } else if constexpr (std::is_same_v<Stored, Float16>) {
      return {widen(Float16{uint16_t(sample)}), widen(Float16{uint16_t(sample >> 16)})};
    } else {
      return sample;
    }
  }

  static CN_DEVICE Sample encode(const Vec2<Real>& v) {
    if constexpr (std::is_same_v<Stored, Float16>) {
      return bit_cast<Sample>(__half2_raw(__floats2half2_rn(v.re, v.im)));
    } else if constexpr (std::is_same_v<Stored, BFloat16>) {
      return bit_cast<Sample>(__nv_bfloat162_raw(__floats2bfloat162_rn(v.re, v.im)));
    } else {
      return v;
    }
  }

  static CN_DEVICE Samples unpack(const Packed& packed) {
    if constexpr (kInterleaved) {
      return bit_cast<Samples>(packed);
    } else {
      const auto parts = bit_cast<Vec2<Words>>(packed);
      Array<Vec2<Word>, kWords> pairs;
      CN_UNROLL
      for (int i = 0; i < kWords; ++i) pairs[i] = zip({parts.re[i], parts.im[i]});
      return bit_cast<Samples>(pairs);
    }
  }

  static CN_DEVICE Packed pack(const Samples& samples) {
    if constexpr (kInterleaved) {
      return bit_cast<Packed>(samples);
    } else {
      const auto pairs = bit_cast<Array<Vec2<Word>, kWords>>(samples);
      Vec2<Words> parts;
      CN_UNROLL
      for (int i = 0; i < kWords; ++i) {
        const Vec2<Word> words = zip(pairs[i]);
        parts.re[i] = words.re;
        parts.im[i] = words.im;
      }
      return bit_cast<Packed>(parts);
    }
  }

 private:
  using Word = std::conditional_t<sizeof(Stored) == 2, uint32_t, Stored>;
  static constexpr int kWords = kVectorBytes / sizeof(Word);
  using Words = Array<Word, kWords>;

  // From a word of each part to the samples in them, and back: (r0 r1)(i0 i1) <-> (r0 i0)(r1 i1).
  static CN_DEVICE Vec2<Word> zip(const Vec2<Word>& words) {
    if constexpr (sizeof(Stored) == 2) {
      return {__byte_perm(words.re, words.im, 0x5410), __byte_perm(words.re, words.im, 0x7632)};
    } else {
      return words;
    }
  }
};

}  // namespace complexnorm::cuda
