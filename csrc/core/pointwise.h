// The work done on each sample. T is float, double, or SIMD lanes that overload the primitives.
// Every fused operation is spelled out, so backward recomputes the forward's sign bit for bit.
//
// Here and in the loops, no local struct of lanes is const. GCC would keep it in memory and copy it
// in 16-byte pieces, whose reloading stalls: that made an AVX2 pass four times slower.
#pragma once

#include <cmath>
#include <type_traits>

#include "core/mat2.h"

namespace complexnorm {

CN_INLINE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
CN_INLINE double multiply_add(double a, double b, double c) { return fma(a, b, c); }

CN_INLINE float if_positive(float test, float a, float b) { return test > 0 ? a : b; }
CN_INLINE double if_positive(double test, double a, double b) { return test > 0 ? a : b; }

// A factor of zero masks even an infinity or a NaN, as ReLU does.
CN_INLINE float masking_product(float a, float factor) { return factor != 0 ? a * factor : 0; }
CN_INLINE double masking_product(double a, double factor) { return factor != 0 ? a * factor : 0; }

template <class T>
CN_INLINE Vec2<T> multiply_add(const Mat2<T>& m, const Vec2<T>& v, const Vec2<T>& offset) {
  return {multiply_add(m.xx, v.re, multiply_add(m.xy, v.im, offset.re)),
          multiply_add(m.yx, v.re, multiply_add(m.yy, v.im, offset.im))};
}

template <class T>
CN_INLINE Vec2<T> evaluate(const Affine<T>& f, const Vec2<T>& v) {
  return multiply_add(f.matrix, v, f.offset);
}

// Each negative part times `slope`. A NaN stays one.
template <class T>
CN_INLINE Vec2<T> leak(const Vec2<T>& v, const T& slope) {
  return {if_positive(T{} - v.re, masking_product(v.re, slope), v.re),
          if_positive(T{} - v.im, masking_product(v.im, slope), v.im)};
}

// Each part of g, times `slope` where that part of v is not positive.
template <class T>
CN_INLINE Vec2<T> leak_gradient(const Vec2<T>& v, const Vec2<T>& g, const T& slope) {
  return {if_positive(v.re, g.re, masking_product(g.re, slope)),
          if_positive(v.im, g.im, masking_product(g.im, slope))};
}

// Adds a sample's term of the slope's gradient. v is its value before the activation.
template <class T>
CN_INLINE T plus_slope_gradient(T sum, const Vec2<T>& v, const Vec2<T>& g) {
  sum = if_positive(v.re, sum, multiply_add(g.re, v.re, sum));
  return if_positive(v.im, sum, multiply_add(g.im, v.im, sum));
}

// Centres a channel and brings it to unit size before any matrix touches it. The scales are powers
// of two, so this rounds as a plain subtraction does, but cannot overflow.
template <class T>
struct Frame {
  Vec2<T> scale, shift;
};

template <class T>
CN_INLINE Vec2<T> centre(const Frame<T>& frame, const Vec2<T>& x) {
  return {multiply_add(x.re, frame.scale.re, frame.shift.re),
          multiply_add(x.im, frame.scale.im, frame.shift.im)};
}

// y = activation(affine(centre(x)))
template <class T>
struct ForwardMap {
  Frame<T> frame;
  Affine<T> affine;
  T slope;
};

template <bool kActivated, class T>
CN_INLINE Vec2<T> forward_sample(const ForwardMap<T>& map, const Vec2<T>& x) {
  Vec2<T> y = evaluate(map.affine, centre(map.frame, x));
  return kActivated ? leak(y, map.slope) : y;
}

// What a backward pass reads beside the gradient.
enum class Saved {
  kNothing,
  kLinear,  // the input or the output of a layer without activation; only the frame differs
  kInput,   // the input of an activated layer
  kOutput,  // the output of an activated layer
};

// Calls f with `saved` as a compile-time constant.
template <class F>
CN_INLINE auto dispatch(Saved saved, F&& f) {
  switch (saved) {
    case Saved::kNothing: return f(std::integral_constant<Saved, Saved::kNothing>{});
    case Saved::kLinear: return f(std::integral_constant<Saved, Saved::kLinear>{});
    case Saved::kInput: return f(std::integral_constant<Saved, Saved::kInput>{});
    default: return f(std::integral_constant<Saved, Saved::kOutput>{});
  }
}

// Leads from a saved sample back to what the forward saw.
template <class T>
struct Recovery {
  ForwardMap<T> forward;  // when the output was saved, the frame centres the output
  T inverse_slope;
};

template <class T>
struct Recovered {
  Vec2<T> gradient;  // with respect to the value before the activation
  Vec2<T> centred;
  Vec2<T> before_activation;
};

template <Saved kSaved, class T>
CN_INLINE Recovered<T> recover(const Recovery<T>& recovery, const Vec2<T>& g,
                               const Vec2<T>& saved) {
  const ForwardMap<T>& forward = recovery.forward;
  if constexpr (kSaved == Saved::kOutput) {
    Vec2<T> before = leak(saved, recovery.inverse_slope);
    return {leak_gradient(saved, g, forward.slope), centre(forward.frame, before), before};
  } else if constexpr (kSaved == Saved::kInput) {
    Vec2<T> centred = centre(forward.frame, saved);
    Vec2<T> before = evaluate(forward.affine, centred);
    return {leak_gradient(before, g, forward.slope), centred, before};
  } else {
    return {g, centre(forward.frame, saved), Vec2<T>{}};
  }
}

// Terms that one float32 accumulator may take before it is flushed to float64. With 32, a constant
// gradient lost 7 units in the last place.
constexpr int kTermsPerFlush = 16;

template <class T>
struct GradientSums {
  Vec2<T> gradient;
  Mat2<T> product;  // of gradient centred^T
  T slope;
};

template <class T>
CN_INLINE GradientSums<T> merge(const GradientSums<T>& a, const GradientSums<T>& b) {
  return {a.gradient + b.gradient, a.product + b.product, a.slope + b.slope};
}

template <Saved kSaved, class T>
CN_INLINE void accumulate(GradientSums<T>& sums, const Recovery<T>& recovery, const Vec2<T>& g,
                          const Vec2<T>& saved) {
  Recovered<T> sample = recover<kSaved>(recovery, g, saved);
  sums.gradient = sums.gradient + sample.gradient;
  if constexpr (kSaved != Saved::kNothing) {
    Mat2<T>& p = sums.product;
    p.xx = multiply_add(sample.gradient.re, sample.centred.re, p.xx);
    p.xy = multiply_add(sample.gradient.re, sample.centred.im, p.xy);
    p.yx = multiply_add(sample.gradient.im, sample.centred.re, p.yx);
    p.yy = multiply_add(sample.gradient.im, sample.centred.im, p.yy);
  }
  if constexpr (kSaved == Saved::kInput || kSaved == Saved::kOutput) {
    sums.slope = plus_slope_gradient(sums.slope, sample.before_activation, g);
  }
}

// dx = from_gradient g + from_sample(centred)
template <class T>
struct BackwardMap {
  Recovery<T> recovery;
  Mat2<T> from_gradient;
  Affine<T> from_sample;
};

template <class To, class From>
CN_INLINE Frame<To> cast(const Frame<From>& frame) {
  return {cast<To>(frame.scale), cast<To>(frame.shift)};
}

template <class To>
CN_INLINE ForwardMap<To> cast(const ForwardMap<double>& map) {
  return {cast<To>(map.frame), cast<To>(map.affine), To(map.slope)};
}

template <class To>
CN_INLINE Recovery<To> cast(const Recovery<double>& recovery) {
  return {cast<To>(recovery.forward), To(recovery.inverse_slope)};
}

template <class To>
CN_INLINE BackwardMap<To> cast(const BackwardMap<double>& map) {
  return {cast<To>(map.recovery), cast<To>(map.from_gradient), cast<To>(map.from_sample)};
}

template <Saved kSaved, class T>
CN_INLINE Vec2<T> backward_sample(const BackwardMap<T>& map, const Vec2<T>& g,
                                  const Vec2<T>& saved) {
  Recovered<T> sample = recover<kSaved>(map.recovery, g, saved);
  Vec2<T> through_statistics =
      kSaved == Saved::kNothing ? Vec2<T>{} : evaluate(map.from_sample, sample.centred);
  return multiply_add(map.from_gradient, sample.gradient, through_statistics);
}

}  // namespace complexnorm
