// The primitives that an instruction set supplies, here in the compiler's own vector extensions.
// An instruction set derives from Portable and replaces those that it has better instructions for.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "core/dtype.h"

namespace complexnorm::cpu {

template <class T, int kBytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kBytes)));
};

template <class T, int kBytes>
using Vector = typename VectorOf<T, kBytes>::Type;

template <int kVectorBytes>
struct Portable {
  static constexpr int kBytes = kVectorBytes;
  using Floats = Vector<float, kBytes>;
  using Doubles = Vector<double, kBytes>;
  using HalfFloats = Vector<float, kBytes / 2>;  // as many lanes as Doubles
  using Words = Vector<uint32_t, kBytes>;
  using Shorts = Vector<uint16_t, kBytes / 2>;  // as many lanes as Floats

  template <class V>
  static CN_INLINE V multiply_add(V a, V b, V c) {
    return a * b + c;
  }

  template <int kHalf>
  static CN_INLINE Doubles to_doubles(Floats v) {
    Doubles half;
    for (int i = 0; i < kBytes / 8; ++i) half[i] = v[kHalf * kBytes / 8 + i];
    return half;
  }

  static CN_INLINE Doubles widen_half(HalfFloats v) { return __builtin_convertvector(v, Doubles); }

  template <class V>
  static CN_INLINE V square_root(V v) {
    for (size_t i = 0; i < kBytes / sizeof v[0]; ++i) v[i] = std::sqrt(v[i]);
    return v;
  }

  static CN_INLINE Words to_words(Shorts v) { return __builtin_convertvector(v, Words); }

  // Every lane must fit.
  static CN_INLINE Shorts to_shorts(Words v) { return __builtin_convertvector(v, Shorts); }

  static CN_INLINE Floats decode_float16(Shorts v) {
    Floats floats;
    for (int i = 0; i < kBytes / 4; ++i) floats[i] = to_float(Float16{v[i]});
    return floats;
  }

  static CN_INLINE Shorts encode_float16(Floats v) {
    Shorts shorts;
    for (int i = 0; i < kBytes / 4; ++i) shorts[i] = to_float16(v[i]).bits;
    return shorts;
  }

  // These two touch no memory past the first `count` lanes. Loading clears the other lanes.
  template <class V, class T>
  static CN_INLINE V load_first(const T* from, int count) {
    V v{};
    memcpy(&v, from, count * sizeof(T));
    return v;
  }

  template <class V, class T>
  static CN_INLINE void store_first(T* to, V v, int count) {
    memcpy(to, &v, count * sizeof(T));
  }

  // A store that passes the caches by, to an address that is aligned to the vector's size. Other
  // threads may not see it before `end_streaming`.
  template <class V>
  static CN_INLINE void stream(void* to, V v) {
    memcpy(to, &v, sizeof v);
  }

  static CN_INLINE void end_streaming() {}
};

}  // namespace complexnorm::cpu
