// Adjacent channels as the lanes of a vector, for the float64 algebra of core/.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "core/number.h"
#include "cpu/simd/lanes.h"

namespace complexnorm::cpu {

// The counterpart of OneChannel. If there are fewer channels than lanes, the spare lanes repeat the
// last channel: they load and store what it does, so nothing needs a mask.
template <class Isa>
class AdjacentChannels {
 public:
  using Number = Lanes<Isa, double>;
  static constexpr int kCount = Number::kCount;

  CN_INLINE AdjacentChannels(int64_t first, int64_t count) : first(first) {
    for (int lane = 0; lane < kCount; ++lane) steps_[lane] = std::min<int64_t>(lane, count - 1);
  }

  // The same lanes, counted from another first.
  CN_INLINE AdjacentChannels from(int64_t other_first) const {
    AdjacentChannels moved = *this;
    moved.first = other_first;
    return moved;
  }

  // The same first lane, with the others `distance` times as far from it.
  CN_INLINE AdjacentChannels apart(int64_t distance) const {
    AdjacentChannels spread = *this;
    for (int64_t& step : spread.steps_) step *= distance;
    return spread;
  }

  // The sets that the lanes belong to, if each has `members` channels.
  CN_INLINE AdjacentChannels sets(int64_t members) const {
    if (members == 1) return *this;
    AdjacentChannels sets = from(first / members);
    for (int64_t& step : sets.steps_) step = (first % members + step) / members;
    return sets;
  }

  template <class Stored>
  CN_INLINE Number load(const Stored* entry, int64_t stride) const {
    if constexpr (std::is_same_v<Stored, float>) {
      return gather(entry + first * stride, stride, kLanes);
    } else {
      Number value;
      load_unusual(entry + first * stride, stride, value);
      return value;
    }
  }

  template <class Stored>
  CN_INLINE void store(Stored* entry, int64_t stride, Number value) const {
    if constexpr (std::is_same_v<Stored, float>) {
      scatter(entry + first * stride, stride, value, kLanes);
    } else {
      store_unusual(entry + first * stride, stride, value);
    }
  }

  template <template <class> class Record>
  CN_INLINE Record<Number> load(const Record<double>* records) const {
    Fields<Record, Number> fields;
    const double* const entries = reinterpret_cast<const double*>(records + first);
#pragma GCC unroll 32
    for (size_t i = 0; i < fields.size(); ++i)
      fields[i] = gather(entries + i, fields.size(), kLanes);
    return bit_cast<Record<Number>>(fields);
  }

  // Rounds to Real.
  template <template <class> class Record, class Real>
  CN_INLINE void store(Record<Real>* records, const Record<Number>& value,
                       int64_t stride = sizeof(Record<Real>) / sizeof(Real)) const {
    auto fields = bit_cast<Fields<Record, Number>>(value);
    Real* const entries = reinterpret_cast<Real*>(records) + first * stride;
#pragma GCC unroll 32
    for (size_t i = 0; i < fields.size(); ++i) scatter(entries + i, stride, fields[i], kLanes);
  }

  // Rounds to Real. The spare lanes are stored too, so the arrays must hold whole vectors.
  template <template <class> class Record, class Real, size_t kSize>
  CN_INLINE void store_side_by_side(Record<std::array<Real, kSize>>& arrays,
                                    const Record<Number>& value) const {
    static_assert(kSize % kCount == 0);
    auto fields = bit_cast<Fields<Record, Number>>(value);
    Real* const entries = reinterpret_cast<Real*>(&arrays) + first;
#pragma GCC unroll 32
    for (size_t i = 0; i < fields.size(); ++i) {
      const auto rounded =
          __builtin_convertvector(fields[i].v, Vector<Real, kCount * sizeof(Real)>);
      memcpy(entries + i * kSize, &rounded, sizeof rounded);
    }
  }

  int64_t first;

 private:
  static constexpr std::make_integer_sequence<int, kCount> kLanes{};
  using Floats = typename Isa::HalfFloats;
  using Doubles = typename Number::Native;

  template <class Stored, int... kLane>
  CN_INLINE Number gather(const Stored* from, int64_t stride,
                          std::integer_sequence<int, kLane...>) const {
    if constexpr (std::is_same_v<Stored, float>) {
      return Isa::widen_half(Floats{from[steps_[kLane] * stride]...});
    } else {
      return Doubles{to_double(from[steps_[kLane] * stride])...};
    }
  }

  template <class Stored, int... kLane>
  CN_INLINE void scatter(Stored* to, int64_t stride, Number value,
                         std::integer_sequence<int, kLane...>) const {
    if constexpr (std::is_same_v<Stored, float>) {
      const Floats narrow = __builtin_convertvector(value.v, Floats);
      ((to[steps_[kLane] * stride] = narrow[kLane]), ...);
    } else {
      ((to[steps_[kLane] * stride] = round_to<Stored>(value.v[kLane])), ...);
    }
  }

  // State is seldom anything but float32, and the algebra would inline each of these dozens of
  // times. They take references because GCC loses the upper lanes of a vector that a function
  // returns in a struct, if the target was set by a pragma.
  template <class Stored>
  [[gnu::noinline]] void load_unusual(const Stored* from, int64_t stride, Number& value) const {
    value = gather(from, stride, kLanes);
  }

  template <class Stored>
  [[gnu::noinline]] void store_unusual(Stored* to, int64_t stride, const Number& value) const {
    scatter(to, stride, value, kLanes);
  }

  int64_t steps_[kCount];
};

}  // namespace complexnorm::cpu
