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
    const Steps lanes = lane_numbers(kLanes), last = Steps{} + (count - 1);
    steps_ = lanes < last ? lanes : last;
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
    spread.steps_ *= distance;
    return spread;
  }

  // The sets that the lanes belong to, if each has `members` channels.
  CN_INLINE AdjacentChannels sets(int64_t members) const {
    if (members == 1) return *this;
    AdjacentChannels sets = from(first / members);
    sets.steps_ = (steps_ + first % members) / members;
    return sets;
  }

  template <class Stored>
  CN_INLINE Number load(const Stored* entry, int64_t stride) const {
    if constexpr (std::is_same_v<Stored, float>) {
      return gather(entry + first * stride, steps_, stride, kLanes);
    } else {
      Number value;
      load_unusual(entry + first * stride, steps_ * stride, value);
      return value;
    }
  }

  template <class Stored>
  CN_INLINE void store(Stored* entry, int64_t stride, Number value) const {
    if constexpr (std::is_same_v<Stored, float>) {
      scatter(entry + first * stride, steps_, stride, value, kLanes);
    } else {
      store_unusual(entry + first * stride, steps_ * stride, value);
    }
  }

  template <template <class> class Record>
  CN_INLINE Record<Number> load(const Record<double>* records) const {
    Fields<Record, Number> fields;
    load_squares(reinterpret_cast<const double*>(records + first), fields, kLanes);
    return bit_cast<Record<Number>>(fields);
  }

  // Rounds to Real.
  template <template <class> class Record, class Real>
  CN_INLINE void store(Record<Real>* records, const Record<Number>& value,
                       int64_t stride = sizeof(Record<Real>) / sizeof(Real)) const {
    auto fields = bit_cast<Fields<Record, Number>>(value);
    store_squares(reinterpret_cast<Real*>(records) + first * stride, stride, fields, kLanes);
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

  using Steps = typename Number::Mask;  // from the first lane's channel to each lane's

  template <int... kLane>
  static CN_INLINE Steps lane_numbers(std::integer_sequence<int, kLane...>) {
    return Steps{kLane...};
  }

  // Records are moved kCount fields at a time, as a square that is transposed in registers. The
  // last square overlaps the one before it, so that only a short record needs a mask.
  static constexpr int first_field(int done, int fields) {
    return std::max(0, std::min(done, fields - kCount));
  }

  template <int kDone = 0, size_t kFields, int... kLane>
  CN_INLINE void load_squares(const double* records, std::array<Number, kFields>& fields,
                              std::integer_sequence<int, kLane...> lanes) const {
    constexpr int kFirst = first_field(kDone, kFields);
    auto square = Transposition<Number>::of(
        {load_fields<kFields>(records + steps_[kLane] * kFields + kFirst)...});
    ((kLane < int(kFields) ? void(fields[kFirst + kLane] = square[kLane]) : void()), ...);
    if constexpr (kDone + kCount < kFields) load_squares<kDone + kCount>(records, fields, lanes);
  }

  template <int kDone = 0, class Real, size_t kFields, int... kLane>
  CN_INLINE void store_squares(Real* records, int64_t stride,
                               const std::array<Number, kFields>& fields,
                               std::integer_sequence<int, kLane...> lanes) const {
    constexpr int kFirst = first_field(kDone, kFields), kLast = kFields - 1;
    auto square =
        Transposition<Number>::of({fields[kFirst + kLane < kLast ? kFirst + kLane : kLast]...});
    (store_fields<kFields>(records + steps_[kLane] * stride + kFirst, square[kLane]), ...);
    if constexpr (kDone + kCount < kFields)
      store_squares<kDone + kCount>(records, stride, fields, lanes);
  }

  template <int kFields>
  static CN_INLINE Number load_fields(const double* from) {
    if constexpr (kFields < kCount) return Isa::template load_first<Doubles>(from, kFields);
    Doubles values;
    memcpy(&values, from, sizeof values);
    return values;
  }

  template <int kFields, class Real>
  static CN_INLINE void store_fields(Real* to, Number values) {
    if constexpr (kFields < kCount) {
      static_assert(std::is_same_v<Real, double>);
      Isa::store_first(to, values.v, kFields);
    } else {
      const auto rounded = __builtin_convertvector(values.v, Vector<Real, kCount * sizeof(Real)>);
      memcpy(to, &rounded, sizeof rounded);
    }
  }

  template <class Stored, int... kLane>
  static CN_INLINE Number gather(const Stored* from, const Steps& steps, int64_t stride,
                                 std::integer_sequence<int, kLane...>) {
    if constexpr (std::is_same_v<Stored, float>) {
      return Isa::widen_half(Floats{from[steps[kLane] * stride]...});
    } else {
      return Doubles{to_double(from[steps[kLane] * stride])...};
    }
  }

  template <class Stored, int... kLane>
  static CN_INLINE void scatter(Stored* to, const Steps& steps, int64_t stride, Number value,
                                std::integer_sequence<int, kLane...>) {
    if constexpr (std::is_same_v<Stored, float>) {
      const Floats narrow = __builtin_convertvector(value.v, Floats);
      ((to[steps[kLane] * stride] = narrow[kLane]), ...);
    } else {
      ((to[steps[kLane] * stride] = round_to<Stored>(value.v[kLane])), ...);
    }
  }

  // Most state is float32, and the algebra would inline each of these dozens of times. They take
  // references because GCC loses the upper lanes of a vector that a function returns in a struct,
  // if the target was set by a pragma. They are static, or every object of this class would live
  // in memory, where copying it stalls.
  template <class Stored>
  [[gnu::noinline]] static void load_unusual(const Stored* from, const Steps& offsets,
                                             Number& value) {
    value = gather(from, offsets, 1, kLanes);
  }

  template <class Stored>
  [[gnu::noinline]] static void store_unusual(Stored* to, const Steps& offsets,
                                              const Number& value) {
    scatter(to, offsets, 1, value, kLanes);
  }

  Steps steps_;
};

}  // namespace complexnorm::cpu
