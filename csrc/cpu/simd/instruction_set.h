// Instantiates every pass for one instruction set. `Isa` must be declared in an unnamed namespace:
// that keeps all of this code private to the one file that is compiled for its target.
#pragma once

#include "cpu/passes.h"
#include "cpu/simd/columns.h"
#include "cpu/simd/finish.h"
#include "cpu/simd/mod_relu.h"
#include "cpu/simd/narrow_halves.h"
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

// Calls visit(a value of the dtype), which must suit Real.
template <class Real, class Visit>
auto with_stored_as(DType dtype, Visit visit) {
  if constexpr (std::is_same_v<Real, float>) {
    if (dtype == DType::kFloat16) return visit(Float16{});
    if (dtype == DType::kBFloat16) return visit(BFloat16{});
  }
  return visit(Real{});
}

// Calls visit(a null pointer to the geometry's Operand).
template <class Isa, class Real, class Visit>
auto with_operand(const Geometry& geometry, Visit visit) {
  return with_stored_as<Real>(geometry.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    return geometry.interleaved ? visit(static_cast<Operand<Isa, Stored, true>*>(nullptr))
                                : visit(static_cast<Operand<Isa, Stored, false>*>(nullptr));
  });
}

// The same for columns order, which has one more operand.
template <class Isa, class Real, class Visit>
auto with_column_operand(const Geometry& geometry, Visit visit) {
  if constexpr (std::is_same_v<Real, float>) {
    if (geometry.narrow_halves) {
      return with_stored_as<Real>(geometry.dtype, [&](auto stored) {
        return visit(static_cast<NarrowHalves<Isa, decltype(stored)>*>(nullptr));
      });
    }
  }
  return with_operand<Isa, Real>(geometry, visit);
}

template <class Isa, class Real>
Kernels<Real> kernels_for(const Geometry& geometry, Order order) {
  const auto planes = [](auto* operand) {
    return Variants<Planes<std::decay_t<decltype(*operand)>>>::kPasses;
  };
  const auto columns = [](auto* operand) {
    return Variants<Columns<std::decay_t<decltype(*operand)>>>::kPasses;
  };
  return {order == Order::kPlanes ? with_operand<Isa, Real>(geometry, planes)
                                  : with_column_operand<Isa, Real>(geometry, columns),
          Finish<Isa, Real>::kFinishers};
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
  const auto planes = [](auto* operand) {
    using Loops = ModRelu<std::decay_t<decltype(*operand)>>;
    return ModReluPasses{Loops::planes_forward, Loops::planes_backward};
  };
  const auto columns = [](auto* operand) {
    using Loops = ModRelu<std::decay_t<decltype(*operand)>>;
    return ModReluPasses{Loops::columns_forward, Loops::columns_backward};
  };
  const auto choose = [&](auto real) {
    return order == Order::kPlanes ? with_operand<Isa, decltype(real)>(geometry, planes)
                                   : with_column_operand<Isa, decltype(real)>(geometry, columns);
  };
  return geometry.dtype == DType::kFloat64 ? choose(double{}) : choose(float{});
}

template <class Isa>
constexpr InstructionSet kInstructionSet{Isa::kName,
                                         kernels_for<Isa, float>,
                                         kernels_for<Isa, double>,
                                         row_kernels_for<Isa, float>,
                                         row_kernels_for<Isa, double>,
                                         mod_relu_for<Isa>};

}  // namespace complexnorm::cpu
