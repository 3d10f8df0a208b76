#include "cpu/simd/prelude.h"

#ifdef __x86_64__
CN_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")

#include "cpu/isa.h"
#include "cpu/simd/instruction_set.h"

namespace complexnorm::cpu {
namespace {

// Conversions use their masked forms with every lane on. The machine code is the same, but the
// plain forms make GCC 12 warn about its own headers.
struct Avx512 : Portable<64> {
  static constexpr char kName[] = "avx512";
  static constexpr __mmask8 kAll8 = 0xff;
  static constexpr __mmask16 kAll16 = 0xffff;

  static CN_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
    return _mm512_fmadd_ps(a, b, c);
  }

  static CN_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) {
    return _mm512_fmadd_pd(a, b, c);
  }

  template <int kHalf>
  static CN_INLINE Doubles to_doubles(Floats v) {
    return _mm512_maskz_cvtps_pd(kAll8, _mm512_extractf32x8_ps(v, kHalf));
  }

  static CN_INLINE Doubles widen_half(HalfFloats v) { return _mm512_maskz_cvtps_pd(kAll8, v); }
  static CN_INLINE Floats square_root(Floats v) { return _mm512_maskz_sqrt_ps(kAll16, v); }
  static CN_INLINE Doubles square_root(Doubles v) { return _mm512_maskz_sqrt_pd(kAll8, v); }

  template <class V>
  static CN_INLINE void stream(void* to, V v) {
    if constexpr (sizeof v == 32) {
      _mm256_stream_si256(static_cast<__m256i*>(to), __m256i(v));
    } else {
      _mm512_stream_si512(static_cast<__m512i*>(to), __m512i(v));
    }
  }

  static CN_INLINE void end_streaming() { _mm_sfence(); }

  static CN_INLINE Words to_words(Shorts v) {
    return Words(_mm512_maskz_cvtepu16_epi32(kAll16, __m256i(v)));
  }

  static CN_INLINE Shorts to_shorts(Words v) {
    return Shorts(_mm512_maskz_cvtepi32_epi16(kAll16, __m512i(v)));
  }

  static CN_INLINE Floats decode_float16(Shorts v) {
    return _mm512_maskz_cvtph_ps(kAll16, __m256i(v));
  }

  static CN_INLINE Shorts encode_float16(Floats v) {
    return Shorts(_mm512_maskz_cvtps_ph(kAll16, v, _MM_FROUND_TO_NEAREST_INT));
  }

  template <class V, class T>
  static CN_INLINE V load_first(const T* from, int count) {
    if constexpr (sizeof(T) == 2) {
      return V(_mm256_maskz_loadu_epi16(mask(count), from));
    } else {
      return V(_mm512_maskz_loadu_epi32(mask(count * sizeof(T) / 4), from));
    }
  }

  template <class V, class T>
  static CN_INLINE void store_first(T* to, V v, int count) {
    if constexpr (sizeof(T) == 2) {
      _mm256_mask_storeu_epi16(to, mask(count), __m256i(v));
    } else {
      _mm512_mask_storeu_epi32(to, mask(count * sizeof(T) / 4), __m512i(v));
    }
  }

  static CN_INLINE __mmask16 mask(unsigned lanes) { return (1u << lanes) - 1; }
};

}  // namespace

const InstructionSet kAvx512 = kInstructionSet<Avx512>;

}  // namespace complexnorm::cpu

CN_END_TARGET
#endif
