// modReLU: y = max(0, |z| + bias) z / |z|, and 0 at z = 0. T is float, double or SIMD lanes.
//
// With u = z / |z| and t = i u, an active sample has
//
//   y = z + bias u        dz = g + (bias / |z|) (g . t) t        dbias = g . u
//
// Other libraries write u as exp(i angle(z)), which at z = 0 is 1, or -1 if the real part is -0.
// With `by_angle` so is ours. There dz is 0 either way.
#pragma once

#include "core/channel_array.h"
#include "core/pointwise.h"
#include "core/view.h"

namespace complexnorm {

// Every batch has the same bias. There are several batches only if there is one channel.
struct ModReluForwardJob {
  Geometry geometry;
  View input, output;
  ChannelArray bias;
  bool by_angle = false;
};

// Either gradient may be absent.
struct ModReluBackwardJob {
  Geometry geometry;
  View grad_output, input, grad_input;
  ChannelArray bias, grad_bias;
  bool by_angle = false;
};

template <class T>
struct Polar {
  Vec2<T> direction;
  T length;  // positive unless z = 0
  T gate;    // positive if the sample is active, and NaN if it is not finite
  T gain;    // bias / |z|
};

// A sample whose square would overflow or lose digits is first scaled by a power of two.
template <class Real, class T>
CN_INLINE Polar<T> polar(const Vec2<T>& z, const T& bias, bool by_angle) {
  constexpr bool kIsFloat = sizeof(Real) == sizeof(float);
  constexpr Real kLargeSquare = Real(kIsFloat ? 0x1p100 : 0x1p900);
  constexpr Real kUp = Real(kIsFloat ? 0x1p90 : 0x1p700), kDown = 1 / kUp;
  T square = multiply_add(z.re, z.re, z.im * z.im);
  T is_large = square - T(kLargeSquare), is_small = T(1 / kLargeSquare) - square;
  T scale = if_positive(is_large, T(kDown), if_positive(is_small, T(kUp), T(1)));
  T back = if_positive(is_large, T(kUp), if_positive(is_small, T(kDown), T(1)));

  Vec2<T> scaled = scale * z;
  T length = square_root(multiply_add(scaled.re, scaled.re, scaled.im * scaled.im));
  T inverse = if_positive(length, T(1) / length, T(0));
  Vec2<T> direction = inverse * scaled;
  T gate = multiply_add(length, back, bias);
  if (by_angle) {
    direction.re = if_positive(length, direction.re, copy_sign(T(1), z.re));
  } else {
    gate = if_positive(length, gate, length);
  }
  return {direction, length, gate, bias * scale * inverse};
}

template <class T>
CN_INLINE T gated(const T& gate, const T& value) {
  return if_positive(gate, value, gate - gate);
}

template <class Real, class T>
CN_INLINE Vec2<T> mod_relu(const Vec2<T>& z, const T& bias, bool by_angle) {
  Polar<T> p = polar<Real>(z, bias, by_angle);
  return {gated(p.gate, multiply_add(bias, p.direction.re, z.re)),
          gated(p.gate, multiply_add(bias, p.direction.im, z.im))};
}

template <class T>
struct ModReluGradients {
  Vec2<T> input;
  T bias;
};

template <class Real, class T>
CN_INLINE ModReluGradients<T> mod_relu_gradients(const Vec2<T>& g, const Vec2<T>& z, const T& bias,
                                                 bool by_angle) {
  Polar<T> p = polar<Real>(z, bias, by_angle);
  const Vec2<T>& u = p.direction;
  T along = multiply_add(g.re, u.re, g.im * u.im);
  T across = multiply_add(g.im, u.re, -(g.re * u.im));
  T turn = p.gain * across;
  T input_gate = if_positive(p.length, p.gate, p.length);
  return {{gated(input_gate, multiply_add(-turn, u.im, g.re)),
           gated(input_gate, multiply_add(turn, u.re, g.im))},
          gated(p.gate, along)};
}

}  // namespace complexnorm
