// The 16-bit conversions, at every value and on both sides of every rounding boundary.
#include <doctest/doctest.h>

#include <cmath>
#include <initializer_list>
#include <limits>

#include "core/dtype.h"

namespace complexnorm::test {
namespace {

constexpr uint32_t kSign = 0x8000;

template <class Stored, int kFractionBits, Stored (*kEncode)(float), DType kDType>
struct Binary16 {
  static constexpr DType kType = kDType;
  static constexpr int kBias = (1 << (14 - kFractionBits)) - 1;
  static constexpr uint32_t kOne = 1 << kFractionBits, kInfinity = kSign - kOne;

  // By the definition. Infinity's pattern counts as the next power of two, as it does in rounding.
  static double value(uint32_t bits) {
    const int exponent = bits / kOne;
    const double significand = bits % kOne + (exponent ? kOne : 0);
    return std::ldexp(significand, (exponent ? exponent : 1) - kBias - kFractionBits);
  }

  static float decode(uint32_t bits) { return to_float(Stored{uint16_t(bits)}); }
  static uint32_t encode(float x) { return kEncode(x).bits; }
  static bool rounds_to(float x, uint32_t bits) {
    return encode(x) == bits && encode(-x) == (bits | kSign);
  }
};

using Half = Binary16<Float16, 10, to_float16, DType::kFloat16>;
using Brain = Binary16<BFloat16, 7, to_bfloat16, DType::kBFloat16>;

TEST_CASE_TEMPLATE("every 16-bit pattern decodes to its value", T, Half, Brain) {
  for (uint32_t bits = 0; bits < kSign; ++bits) {
    CAPTURE(bits);
    const float positive = T::decode(bits), negative = T::decode(bits | kSign);
    if (bits > T::kInfinity) {
      REQUIRE((std::isnan(positive) && std::isnan(negative)));
    } else {
      REQUIRE(positive == (bits == T::kInfinity ? INFINITY : T::value(bits)));
      REQUIRE((negative == -positive && std::signbit(negative) && !std::signbit(positive)));
    }
  }
  CHECK(largest_finite(T::kType) == T::value(T::kInfinity - 1));
}

TEST_CASE_TEMPLATE("floats round to the nearest 16-bit value, ties to even", T, Half, Brain) {
  for (uint32_t bits = 0; bits < T::kInfinity; ++bits) {
    CAPTURE(bits);
    const float exact = T::value(bits), tie = (T::value(bits) + T::value(bits + 1)) / 2;
    REQUIRE(T::rounds_to(exact, bits));
    REQUIRE(T::rounds_to(std::nextafter(exact, 0.0f), bits));
    REQUIRE(T::rounds_to(std::nextafter(exact, INFINITY), bits));
    REQUIRE(T::rounds_to(std::nextafter(tie, 0.0f), bits));
    REQUIRE(T::rounds_to(tie, bits + bits % 2));
    REQUIRE(T::rounds_to(std::nextafter(tie, INFINITY), bits + 1));
  }
}

TEST_CASE_TEMPLATE("overflow gives infinity, and a NaN stays one", T, Half, Brain) {
  for (double x = T::value(T::kInfinity); x < 0x1p128; x *= 1.25) {
    CHECK(T::rounds_to(x, T::kInfinity));
  }
  CHECK(T::rounds_to(std::numeric_limits<float>::max(), T::kInfinity));
  CHECK(T::rounds_to(INFINITY, T::kInfinity));
  // Truncating or rounding these payloads would make an infinity or a zero of them.
  for (const uint32_t nan : {0x7f800001u, 0x7fc00000u, 0x7fffffffu, 0xff800001u, 0xffffffffu}) {
    CHECK(std::isnan(T::decode(T::encode(bit_cast<float>(nan)))));
  }
}

}  // namespace
}  // namespace complexnorm::test
