// Instantiates every pass for one instruction set. `Isa` must be declared in an unnamed namespace:
// that keeps all of this code private to the one file that is compiled for its target.
#pragma once

#include "cpu/passes.h"
#include "cpu/simd/columns.h"
#include "cpu/simd/finish.h"
#include "cpu/simd/mod_relu.h"
#include "cpu/simd/operand.h"
#include "cpu/simd/planes.h"
#include "cpu/simd/rows.h"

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

// Calls visit(a null pointer to the geometry's Operand). Real must suit its dtype.
template <class Isa, class Real, class Visit>
auto with_operand(const Geometry& geometry, Visit visit) {
  const auto with_stored = [&](auto stored) {
    using Stored = decltype(stored);
    return geometry.interleaved ? visit(static_cast<Operand<Isa, Stored, true>*>(nullptr))
                                : visit(static_cast<Operand<Isa, Stored, false>*>(nullptr));
  };
  if constexpr (std::is_same_v<Real, float>) {
    if (geometry.dtype == DType::kFloat16) return with_stored(Float16{});
    if (geometry.dtype == DType::kBFloat16) return with_stored(BFloat16{});
  }
  return with_stored(Real{});
}

template <class Isa, class Real>
Kernels<Real> kernels_for(const Geometry& geometry, Order order) {
  return with_operand<Isa, Real>(geometry, [&](auto* operand) {
    using AnyOperand = std::remove_pointer_t<decltype(operand)>;
    return Kernels<Real>{order == Order::kPlanes ? Variants<Planes<AnyOperand>>::kPasses
                                                 : Variants<Columns<AnyOperand>>::kPasses,
                         Finish<Isa, Real>::kFinishers};
  });
}

template <class Loops, class Algebra>
struct RowVariants {
  using Real = typename Loops::Real;
  using Centrings = Centring<PerRow<Real>>;

  static void forward(const RowBlock& rows, const Centrings& centrings, const Real* parameters,
                      const View& x, const View& y) {
    const auto pass = rows.slopes ? Loops::template forward<true> : Loops::template forward<false>;
    pass(rows, centrings, parameters, x, y);
  }

  static void backward(const RowBlock& rows, const Centrings& centrings,
                       const RowBackwardMap<PerRow<Real>>& maps, const Real* parameters,
                       const View& g, const View& x, const View& dx) {
    const auto pass =
        rows.slopes ? Loops::template backward<true> : Loops::template backward<false>;
    pass(rows, centrings, maps, parameters, g, x, dx);
  }

  static constexpr RowKernels<Real> kKernels{Loops::kPack,          Loops::lane_of,
                                             Loops::fill,           Loops::copy,
                                             Loops::moments,        forward,
                                             Loops::gradient_sums,  backward,
                                             Algebra::rows_forward, Algebra::prepare_rows_backward,
                                             Algebra::rows_backward};
};

template <class Isa, class Real>
RowKernels<Real> row_kernels_for(const Geometry& geometry, bool runs_are_channels) {
  return with_operand<Isa, Real>(geometry, [&](auto* operand) {
    using AnyOperand = std::remove_pointer_t<decltype(operand)>;
    return runs_are_channels ? RowVariants<RowsOfPlanes<AnyOperand>, Finish<Isa, Real>>::kKernels
                             : RowVariants<Rows<AnyOperand>, Finish<Isa, Real>>::kKernels;
  });
}

template <class Isa>
ModReluPasses mod_relu_for(const Geometry& geometry, Order order) {
  const auto choose = [&](auto* operand) {
    using Loops = ModRelu<std::remove_pointer_t<decltype(operand)>>;
    return order == Order::kPlanes ? ModReluPasses{Loops::planes_forward, Loops::planes_backward}
                                   : ModReluPasses{Loops::columns_forward, Loops::columns_backward};
  };
  return geometry.dtype == DType::kFloat64 ? with_operand<Isa, double>(geometry, choose)
                                           : with_operand<Isa, float>(geometry, choose);
}

template <class Isa>
constexpr InstructionSet kInstructionSet{Isa::kName,
                                         kernels_for<Isa, float>,
                                         kernels_for<Isa, double>,
                                         row_kernels_for<Isa, float>,
                                         row_kernels_for<Isa, double>,
                                         mod_relu_for<Isa>};

}  // namespace complexnorm::cpu
