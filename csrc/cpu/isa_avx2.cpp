#include "cpu/simd/prelude.h"

#ifdef __x86_64__
CN_BEGIN_TARGET("avx2,fma,f16c")

#include "cpu/isa.h"
#include "cpu/simd/instruction_set.h"

namespace complexnorm::cpu {
namespace {

struct Avx2 : Portable<32> {
  static constexpr char kName[] = "avx2";

  static CN_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
    return _mm256_fmadd_ps(a, b, c);
  }

  static CN_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) {
    return _mm256_fmadd_pd(a, b, c);
  }

  template <int kHalf>
  static CN_INLINE Doubles to_doubles(Floats v) {
    return _mm256_cvtps_pd(kHalf ? _mm256_extractf128_ps(v, 1) : _mm256_castps256_ps128(v));
  }

  static CN_INLINE Doubles widen_half(HalfFloats v) { return _mm256_cvtps_pd(v); }
  static CN_INLINE Floats square_root(Floats v) { return _mm256_sqrt_ps(v); }
  static CN_INLINE Doubles square_root(Doubles v) { return _mm256_sqrt_pd(v); }

  template <class V>
  static CN_INLINE void stream(void* to, V v) {
    if constexpr (sizeof v == 16) {
      _mm_stream_si128(static_cast<__m128i*>(to), __m128i(v));
    } else {
      _mm256_stream_si256(static_cast<__m256i*>(to), __m256i(v));
    }
  }

  static CN_INLINE void end_streaming() { _mm_sfence(); }

  static CN_INLINE Words to_words(Shorts v) { return Words(_mm256_cvtepu16_epi32(__m128i(v))); }

  static CN_INLINE Shorts to_shorts(Words v) {
    return Shorts(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(v)),
                                   _mm256_extracti128_si256(__m256i(v), 1)));
  }

  static CN_INLINE Floats decode_float16(Shorts v) { return _mm256_cvtph_ps(__m128i(v)); }

  static CN_INLINE Shorts encode_float16(Floats v) {
    return Shorts(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
  }

  // There are no masked moves of 16-bit lanes, so those go in pairs, and an odd one on its own.
  template <class V, class T>
  static CN_INLINE V load_first(const T* from, int count) {
    if constexpr (sizeof(T) == 2) {
      const __m128i pairs =
          _mm_maskload_epi32(reinterpret_cast<const int*>(from), pair_mask(count));
      if (count % 2 == 0) return V(pairs);
      const Shorts last = Shorts{} + from[count - 1].bits;
      return Shorts{0, 1, 2, 3, 4, 5, 6, 7} == uint16_t(count - 1) ? last : Shorts(pairs);
    } else {
      return V(_mm256_maskload_epi32(reinterpret_cast<const int*>(from), mask<T>(count)));
    }
  }

  template <class V, class T>
  static CN_INLINE void store_first(T* to, V v, int count) {
    if constexpr (sizeof(T) == 2) {
      _mm_maskstore_epi32(reinterpret_cast<int*>(to), pair_mask(count), __m128i(v));
      if (count % 2) to[count - 1].bits = v[count - 1];
    } else {
      _mm256_maskstore_epi32(reinterpret_cast<int*>(to), mask<T>(count), __m256i(v));
    }
  }

  static CN_INLINE __m128i pair_mask(int count) {
    return _mm_cmpgt_epi32(_mm_set1_epi32(count / 2), _mm_setr_epi32(0, 1, 2, 3));
  }

  template <class T>
  static CN_INLINE __m256i mask(int count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(count * int{sizeof(T) / 4}),
                              _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
  }
};

}  // namespace

const InstructionSet kAvx2 = kInstructionSet<Avx2>;

}  // namespace complexnorm::cpu

CN_END_TARGET
#endif
