// Instantiates every pass for one instruction set. `Isa` must be declared in an unnamed namespace:
// that keeps all of this code private to the one file that is compiled for its target.
#pragma once

#include "cpu/passes.h"
#include "cpu/simd/columns.h"
#include "cpu/simd/finish.h"
#include "cpu/simd/operand.h"
#include "cpu/simd/planes.h"

namespace complexnorm::cpu {

// Turns the run-time choices within a pass into compile-time ones.
template <class Loops>
struct Variants {
  using Real = typename Loops::Real;

  static void forward(const Block& block, const ForwardMap<Real>* maps, bool activated,
                      const View& x, const View& y) {
    (activated ? Loops::template forward<true> : Loops::template forward<false>)(block, maps, x, y);
  }

  static void gradient_sums(const Block& block, const BackwardMap<Real>* maps, Saved kind,
                            const View& g, const View& saved, GradientSums<double>* sums) {
    dispatch(kind, [&](auto k) { Loops::template gradient_sums<k>(block, maps, g, saved, sums); });
  }

  static void backward(const Block& block, const BackwardMap<Real>* maps, Saved kind, const View& g,
                       const View& saved, const View& dx) {
    dispatch(kind, [&](auto k) { Loops::template backward<k>(block, maps, g, saved, dx); });
  }

  static constexpr Passes<Real> kPasses{Loops::moments, forward, gradient_sums, backward};
};

template <class AnyOperand>
auto passes_in(Order order) {
  return order == Order::kPlanes ? Variants<Planes<AnyOperand>>::kPasses
                                 : Variants<Columns<AnyOperand>>::kPasses;
}

template <class Isa, class Stored, class Real = typename Codec<Isa, Stored>::Real>
Kernels<Real> kernels_for(const Geometry& geometry, Order order) {
  return {geometry.interleaved ? passes_in<Operand<Isa, Stored, true>>(order)
                               : passes_in<Operand<Isa, Stored, false>>(order),
          Finish<Isa, Real>::kFinishers};
}

template <class Isa>
Kernels<float> float_kernels(const Geometry& geometry, Order order) {
  switch (geometry.dtype) {
    case DType::kFloat16: return kernels_for<Isa, Float16>(geometry, order);
    case DType::kBFloat16: return kernels_for<Isa, BFloat16>(geometry, order);
    default: return kernels_for<Isa, float>(geometry, order);
  }
}

template <class Isa>
constexpr InstructionSet kInstructionSet{Isa::kName, float_kernels<Isa>, kernels_for<Isa, double>};

}  // namespace complexnorm::cpu
