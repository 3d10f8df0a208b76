// The algebra on channels is written for a number type T: double on a GPU, where a thread has one
// channel, and SIMD lanes of double on the CPU. These are the primitives that both supply.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/dtype.h"

namespace complexnorm {

CN_INLINE double select(bool condition, double a, double b) { return condition ? a : b; }
CN_INLINE float square_root(float x) { return sqrtf(x); }
CN_INLINE double square_root(double x) { return sqrt(x); }
CN_INLINE float copy_sign(float x, float sign) { return copysignf(x, sign); }
CN_INLINE double copy_sign(double x, double sign) { return copysign(x, sign); }
CN_INLINE double magnitude(double x) { return fabs(x); }

// The power of two at or below x, which must be positive and normal.
CN_INLINE double power_of_two_below(double x) {
  return bit_cast<double>(bit_cast<uint64_t>(x) & 0x7ff0000000000000);
}

// 1 / power_of_two_below(x), without a division.
CN_INLINE double inverse_power_of_two_below(double x) {
  // The exponent's bits are inverted, which gives twice the inverse.
  return bit_cast<double>(~bit_cast<uint64_t>(x) & 0x7ff0000000000000) * 0.5;
}

// The nearest value that a Real can hold.
template <class Real>
CN_INLINE double rounded_to(double x) {
  return Real(x);
}

// For a number that all channels of a call have in common, such as their count of samples.
CN_INLINE double common_value(double x) { return x; }

// Unlike fmax, this keeps a NaN, so that a bad channel stays visibly bad.
template <class T>
CN_INLINE T at_least(const T& value, const T& least) {
  return select(value < least, least, value);
}

// Says which channels the algebra works on, and moves their numbers from and to memory.
// cpu/simd/channels.h has the counterpart for lanes.
struct OneChannel {
  using Number = double;

  int64_t first;

  // `entry` is channel 0's.
  template <class Stored>
  CN_INLINE double load(const Stored* entry, int64_t stride) const {
    return to_double(entry[first * stride]);
  }

  template <class Stored>
  CN_INLINE void store(Stored* entry, int64_t stride, double value) const {
    entry[first * stride] = round_to<Stored>(value);
  }

  // From and to an array with a struct for each channel.
  template <template <class> class Record>
  CN_INLINE Record<double> load(const Record<double>* records) const {
    return records[first];
  }

  template <template <class> class Record>
  CN_INLINE void store(Record<double>* records, const Record<double>& value) const {
    records[first] = value;
  }
};

template <class Channels>
using NumberOf = typename Channels::Number;

}  // namespace complexnorm
