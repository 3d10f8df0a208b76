// 128-bit vectors in whatever the compiler targets by default: SSE2 on x86-64, NEON on AArch64.
#include "cpu/isa.h"
#include "cpu/simd/instruction_set.h"

#ifdef __aarch64__
#include <arm_neon.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace complexnorm::cpu {
namespace {

struct Baseline : Portable<16> {
  static constexpr char kName[] = "baseline";

#ifdef __aarch64__
  static CN_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

  static CN_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) {
    return vfmaq_f64(c, a, b);
  }

  static CN_INLINE Floats square_root(Floats v) { return vsqrtq_f32(v); }
  static CN_INLINE Doubles square_root(Doubles v) { return vsqrtq_f64(v); }

  static CN_INLINE Floats decode_float16(Shorts v) { return vcvt_f32_f16(vreinterpret_f16_u16(v)); }

  static CN_INLINE Shorts encode_float16(Floats v) { return vreinterpret_u16_f16(vcvt_f16_f32(v)); }
#elif defined(__SSE2__)
  static CN_INLINE Floats square_root(Floats v) { return _mm_sqrt_ps(v); }
  static CN_INLINE Doubles square_root(Doubles v) { return _mm_sqrt_pd(v); }
#endif
};

}  // namespace

const InstructionSet kBaseline = kInstructionSet<Baseline>;

}  // namespace complexnorm::cpu
