// The floating-point formats that data and state are stored in.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/inline.h"

namespace complexnorm {

enum class DType : uint8_t { kFloat16, kBFloat16, kFloat32, kFloat64 };

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

CN_INLINE int64_t size_of(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

CN_INLINE double largest_finite(DType dtype) {
  switch (dtype) {
    case DType::kFloat16: return 0x1.ffcp15;
    case DType::kBFloat16: return 0x1.fep127;
    case DType::kFloat32: return 0x1.fffffep127;
    default: return 0x1.fffffffffffffp1023;
  }
}

template <class To, class From>
CN_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

CN_INLINE float to_float(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }

CN_INLINE float to_float(Float16 x) {
  const uint32_t sign = uint32_t{x.bits & 0x8000u} << 16;
  const uint32_t magnitude = x.bits & 0x7fffu;
  if (magnitude < 0x400) return bit_cast<float>(sign | bit_cast<uint32_t>(magnitude * 0x1p-24f));
  const uint32_t exponent_shift = magnitude < 0x7c00 ? 127 - 15 : 255 - 31;
  return bit_cast<float>(sign | ((magnitude << 13) + (exponent_shift << 23)));
}

// Drops the low kBits of an integer or of integer lanes, rounding to nearest, ties to even.
template <int kBits, class Unsigned>
CN_INLINE Unsigned round_off(const Unsigned& bits) {
  return (bits + ((1u << (kBits - 1)) - 1) + ((bits >> kBits) & 1)) >> kBits;
}

constexpr uint32_t kBFloat16NaN = 0x7fc0;

CN_INLINE BFloat16 to_bfloat16(float x) {
  return {uint16_t(x == x ? round_off<16>(bit_cast<uint32_t>(x)) : kBFloat16NaN)};
}

CN_INLINE Float16 to_float16(float x) {
  const uint32_t sign = bit_cast<uint32_t>(x) >> 16 & 0x8000;
  const uint32_t magnitude = bit_cast<uint32_t>(x) & 0x7fffffff;
  const float size = bit_cast<float>(magnitude);
  if (!(size < 0x1p16f)) return {uint16_t(sign | (x == x ? 0x7c00 : 0x7e00))};
  // Floats next to 1/2 are 2^-24 apart, as float16's subnormals are, so the sum does the rounding.
  if (size < 0x1p-14f) return {uint16_t(sign | (bit_cast<uint32_t>(size + 0.5f) & 0x7ff))};
  return {uint16_t(sign | round_off<13>(magnitude - ((127 - 15) << 23)))};
}

// Calls f with a value of the type that `dtype` is stored as.
template <class F>
CN_INLINE auto with_stored_type(DType dtype, F&& f) {
  switch (dtype) {
    case DType::kFloat16: return f(Float16{});
    case DType::kBFloat16: return f(BFloat16{});
    case DType::kFloat32: return f(float{});
    default: return f(double{});
  }
}

template <class Stored>
CN_INLINE double to_double(Stored x) {
  if constexpr (sizeof(Stored) == 2) {
    return to_float(x);
  } else {
    return x;
  }
}

template <class Stored>
CN_INLINE Stored round_to(double x) {
  if constexpr (std::is_same_v<Stored, Float16>) {
    return to_float16(float(x));
  } else if constexpr (std::is_same_v<Stored, BFloat16>) {
    return to_bfloat16(float(x));
  } else {
    return Stored(x);
  }
}

}  // namespace complexnorm
