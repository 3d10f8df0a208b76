// A thin SIMD number type, which the formulas in core/ take in place of float or double.
#pragma once

#include <array>
#include <cstddef>
#include <type_traits>
#include <utility>

#include "core/dtype.h"
#include "core/jobs.h"
#include "core/moments.h"
#include "core/pointwise.h"
#include "cpu/simd/portable.h"

namespace complexnorm::cpu {

template <class Isa, class T>
struct Lanes {
  using Scalar = T;
  using Native = Vector<T, Isa::kBytes>;
  using Mask = decltype(Native{} < Native{});
  static constexpr int kCount = Isa::kBytes / sizeof(T);

  Native v;

  Lanes() = default;
  CN_INLINE Lanes(Native lanes) : v(lanes) {}
  CN_INLINE Lanes(T value) : v(value - Native{}) {}

  CN_INLINE Lanes operator+(Lanes other) const { return {v + other.v}; }
  CN_INLINE Lanes operator-(Lanes other) const { return {v - other.v}; }
  CN_INLINE Lanes operator*(Lanes other) const { return {v * other.v}; }
  CN_INLINE Lanes operator/(Lanes other) const { return {v / other.v}; }
  CN_INLINE Lanes operator-() const { return {-v}; }
  CN_INLINE Mask operator<(Lanes other) const { return v < other.v; }
  CN_INLINE Mask operator<=(Lanes other) const { return v <= other.v; }
};

template <int (*kSource)(int, int), int kWhich, class V, int... kLane>
CN_INLINE V shuffle(V a, V b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return {__builtin_shufflevector(a.v, b.v, kSource(kWhich, kLane)...)};
#else
  using Indices = decltype(a.v < b.v);
  constexpr Indices kIndices{kSource(kWhich, kLane)...};
  return {__builtin_shuffle(a.v, b.v, kIndices)};
#endif
}

// Lane i of the result is lane kSource(kWhich, i) of a and b laid end to end.
template <int (*kSource)(int, int), int kWhich, class V>
CN_INLINE V shuffle(V a, V b) {
  return shuffle<kSource, kWhich>(a, b, std::make_integer_sequence<int, V::kCount>{});
}

template <class Isa, class T>
CN_INLINE Lanes<Isa, T> multiply_add(Lanes<Isa, T> a, Lanes<Isa, T> b, Lanes<Isa, T> c) {
  return {Isa::multiply_add(a.v, b.v, c.v)};
}

template <class Isa, class T>
CN_INLINE Lanes<Isa, T> if_positive(Lanes<Isa, T> test, Lanes<Isa, T> a, Lanes<Isa, T> b) {
  return {test.v > 0 ? a.v : b.v};
}

template <class Isa, class T>
CN_INLINE Lanes<Isa, T> masking_product(Lanes<Isa, T> a, Lanes<Isa, T> factor) {
  return {factor.v != 0 ? a.v * factor.v : decltype(a.v){}};
}

// The primitives of core/number.h.

template <class Isa, class T>
CN_INLINE Lanes<Isa, T> select(typename Lanes<Isa, T>::Mask condition, Lanes<Isa, T> a,
                               Lanes<Isa, T> b) {
  return {condition ? a.v : b.v};
}

template <class Isa, class T>
CN_INLINE Lanes<Isa, T> square_root(Lanes<Isa, T> x) {
  return {Isa::square_root(x.v)};
}

template <class Isa, class T>
CN_INLINE Lanes<Isa, T> copy_sign(Lanes<Isa, T> x, Lanes<Isa, T> sign) {
  using V = Lanes<Isa, T>;
  using Bits = typename V::Mask;
  const Bits sign_bit = Bits(V(-T(0)).v);
  return {typename V::Native((Bits(x.v) & ~sign_bit) | (Bits(sign.v) & sign_bit))};
}

template <class Isa>
CN_INLINE Lanes<Isa, double> keep_bits(Lanes<Isa, double> x, int64_t bits) {
  using Lanes = Lanes<Isa, double>;
  return {typename Lanes::Native(typename Lanes::Mask(x.v) & bits)};
}

template <class Isa>
CN_INLINE Lanes<Isa, double> magnitude(Lanes<Isa, double> x) {
  return keep_bits(x, 0x7fffffffffffffff);
}

template <class Isa>
CN_INLINE Lanes<Isa, double> power_of_two_below(Lanes<Isa, double> x) {
  return keep_bits(x, 0x7ff0000000000000);
}

template <class Isa>
CN_INLINE Lanes<Isa, double> inverse_power_of_two_below(Lanes<Isa, double> x) {
  using Lanes = Lanes<Isa, double>;
  return Lanes{typename Lanes::Native(~typename Lanes::Mask(x.v) & 0x7ff0000000000000)} * 0.5;
}

template <class Real, class Isa>
CN_INLINE Lanes<Isa, double> rounded_to(Lanes<Isa, double> x) {
  if constexpr (std::is_same_v<Real, double>) {
    return x;
  } else {
    return {Isa::widen_half(__builtin_convertvector(x.v, typename Isa::HalfFloats))};
  }
}

template <class Isa>
CN_INLINE double common_value(Lanes<Isa, double> x) {
  return x.v[0];
}

// As many float64 lanes as a vector has float32 lanes.
template <class Isa>
struct WideLanes {
  using Half = Lanes<Isa, double>;

  Half low, high;

  CN_INLINE WideLanes operator+(const WideLanes& b) const { return {low + b.low, high + b.high}; }
  CN_INLINE WideLanes operator-(const WideLanes& b) const { return {low - b.low, high - b.high}; }
};

template <class Isa>
CN_INLINE WideLanes<Isa> multiply_add(const WideLanes<Isa>& a, const WideLanes<Isa>& b,
                                      const WideLanes<Isa>& c) {
  return {multiply_add(a.low, b.low, c.low), multiply_add(a.high, b.high, c.high)};
}

template <class Isa>
CN_INLINE WideLanes<Isa> widen(Lanes<Isa, float> x) {
  return {{Isa::template to_doubles<0>(x.v)}, {Isa::template to_doubles<1>(x.v)}};
}

template <class Isa>
CN_INLINE Lanes<Isa, double> widen(Lanes<Isa, double> x) {
  return x;
}

template <class V>
CN_INLINE auto widen(const Vec2<V>& v) {
  return Vec2<decltype(widen(v.re))>{widen(v.re), widen(v.im)};
}

template <class V>
CN_INLINE auto widen(const Mat2<V>& m) {
  return Mat2<decltype(widen(m.xx))>{widen(m.xx), widen(m.xy), widen(m.yx), widen(m.yy)};
}

template <class V>
CN_INLINE auto widen(const OffsetSums<V>& sums) {
  const Sym2<V>& s = sums.second;
  return OffsetSums<decltype(widen(s.xx))>{widen(sums.first),
                                           {widen(s.xx), widen(s.xy), widen(s.yy)}};
}

template <class V>
CN_INLINE auto widen(const GradientSums<V>& sums) {
  return GradientSums<decltype(widen(sums.slope))>{widen(sums.gradient), widen(sums.product),
                                                   widen(sums.slope)};
}

template <class V>
CN_INLINE auto widen(const AffineGradientsOf<V>& sums) {
  return AffineGradientsOf<decltype(widen(sums.bias.re))>{widen(sums.weight), widen(sums.bias)};
}

// The structs of core/ hold nothing but numbers of their one parameter type. That lets the
// functions below move whole structs between scalars and lanes. Most go through memory, so they
// belong outside the hot loops.
template <template <class> class Struct, class T>
using Fields = std::array<T, sizeof(Struct<T>) / sizeof(T)>;

// One number, as such a struct.
template <class T>
struct One {
  T value;
};

template <template <class> class Struct, class T, class F, size_t... kField>
CN_INLINE auto map_fields(const Struct<T>& in, F f, std::index_sequence<kField...>) {
  const T* const fields = reinterpret_cast<const T*>(&in);
  using Result = decltype(f(fields[0]));
  return bit_cast<Struct<Result>>(Fields<Struct, Result>{f(fields[kField])...});
}

template <template <class> class Struct, class T, class F>
CN_INLINE auto map_fields(const Struct<T>& in, F f) {
  return map_fields(in, f, std::make_index_sequence<sizeof(Struct<T>) / sizeof(T)>{});
}

// Loads each field from where it lies, so a loop over short planes can afford it.
template <class V, template <class> class Struct>
CN_INLINE Struct<V> broadcast(const Struct<typename V::Scalar>& in) {
  return map_fields(in, [](const typename V::Scalar& field) CN_INLINE_LAMBDA { return V(field); });
}

// Sets a table to zero in one go. In a loop, GCC would start a slow `rep stos` for each entry.
template <class Entry>
CN_INLINE void clear(Entry* table, int64_t count) {
  memset(static_cast<void*>(table), 0, count * sizeof(Entry));
}

// Sums several vectors pairwise and together, in half the operations that one at a time takes. Each
// round adds the lanes that are kDistance apart, and puts the results of two vectors into one.
template <class V>
class JointSum {
 public:
  // The total of vectors[i] is the result's i-th scalar.
  template <int kDistance = 1, size_t kVectors>
  static CN_INLINE auto of(const std::array<V, kVectors>& vectors) {
    if constexpr (kDistance == V::kCount) {
      return vectors;
    } else {
      return of<2 * kDistance>(
          round<kDistance>(vectors, std::make_index_sequence<(kVectors + 1) / 2>{}));
    }
  }

 private:
  template <int kDistance, size_t kVectors, size_t... kPair>
  static CN_INLINE auto round(const std::array<V, kVectors>& in, std::index_sequence<kPair...>) {
    return std::array<V, sizeof...(kPair)>{
        fold<kDistance>(in[2 * kPair], in[std::min(2 * kPair + 1, kVectors - 1)])...};
  }

  template <int kDistance>
  static CN_INLINE V fold(V a, V b) {
    return shuffle<own, kDistance>(a, b) + shuffle<partner, kDistance>(a, b);
  }

  static CN_INLINE constexpr int own(int distance, int lane) {
    return lane + (lane & distance ? V::kCount : 0);
  }
  static CN_INLINE constexpr int partner(int distance, int lane) {
    return own(distance, lane) ^ distance;
  }
};

template <template <class> class Struct, class Isa, class T>
CN_INLINE Struct<T> sum_lanes(const Struct<Lanes<Isa, T>>& in) {
  using V = Lanes<Isa, T>;
  auto totals = JointSum<V>::of(bit_cast<Fields<Struct, V>>(in));
  Struct<T> result;
  memcpy(&result, &totals, sizeof result);
  return result;
}

template <template <class> class Struct, class Isa>
CN_INLINE Struct<double> sum_lanes(const Struct<WideLanes<Isa>>& in) {
  return sum_lanes(map_fields(in, [](const WideLanes<Isa>& x) { return x.low + x.high; }));
}

template <class T, template <class> class Struct, class V>
CN_INLINE Struct<T> get_lane(const Struct<V>& in, int lane) {
  Fields<Struct, T> fields;
  const char* bytes = reinterpret_cast<const char*>(&in) + lane * sizeof(T);
#pragma GCC unroll 32
  for (size_t i = 0; i < fields.size(); ++i) memcpy(&fields[i], bytes + i * sizeof(V), sizeof(T));
  return bit_cast<Struct<T>>(fields);
}

// Lane i of vector j becomes lane j of vector i. Each round swaps the blocks of kDistance lanes
// that lie off the diagonal.
template <class V>
class Transposition {
 public:
  using Square = std::array<V, V::kCount>;

  template <int kDistance = 1>
  static CN_INLINE Square of(const Square& vectors) {
    if constexpr (kDistance == V::kCount) {
      return vectors;
    } else {
      return of<2 * kDistance>(round<kDistance>(vectors, std::make_index_sequence<V::kCount>{}));
    }
  }

 private:
  template <int kDistance, size_t... kVector>
  static CN_INLINE Square round(const Square& in, std::index_sequence<kVector...>) {
    return {shuffle<(kVector & kDistance ? of_second : of_first), kDistance>(
        in[kVector & ~kDistance], in[kVector | kDistance])...};
  }

  static CN_INLINE constexpr int of_first(int distance, int lane) {
    return lane & distance ? V::kCount + lane - distance : lane;
  }
  static CN_INLINE constexpr int of_second(int distance, int lane) {
    return of_first(distance, lane) + distance;
  }
};

}  // namespace complexnorm::cpu
