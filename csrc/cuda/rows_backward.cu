// The gradient of the rows' input.
#include "cuda/accumulator.cuh"
#include "cuda/apply.cuh"
#include "cuda/row_phases.h"
#include "cuda/rows.cuh"

namespace complexnorm::cuda {

template <class Real>
struct WhiteSample {
  Vec2<Real> value, gradient;
};

// The whitened sample, and the gradient with respect to it.
template <class Parameters, class Real>
CN_DEVICE WhiteSample<Real> to_white(const Parameters& parameters, const Place& place, int i,
                                     const Centring<Real>& row, Vec2<Real> g, const Vec2<Real>& x) {
  const ColumnParameters<Real> column = parameters.at(place, i);
  const Vec2<Real> z = whiten(row, x);
  if (parameters.is_activated()) g = leak_gradient(evaluate(column.affine, z), g, column.slope);
  return {z, through_weight(column.affine.matrix, g)};
}

template <class Rows, class Real = typename Rows::Real>
__global__ void __launch_bounds__(kThreads, kResidentBlocksWithAlgebra)
    rows_backward_kernel(const RowWave wave, const RowBackwardJob job,
                         const ParameterTable<Real> table,
                         const Pieces<AffineGradients, WhiteBackwardMap<Real>> pieces) {
  using F = typename Rows::Format;
  const Rows rows(wave, blockIdx.x);
  const Operand<F> dx = rows.operand(job.grad_input);
  typename Rows::template Held<2> held(rows.packs(dx),
                                       {{rows.operand(job.grad_output), rows.operand(job.input)}});
  const auto parameters = rows.parameters(job.parameters, table);
  held.load_scalars();
  const Centring<Real>& row =
      rows.share([&] { return cast<Real>(saved_centring<Real>(job, rows.row())); })[rows.slot()];
  const auto white = [&](const Place& place, const auto& samples, int i) {
    return to_white(parameters, place, i, row, F::decode(samples[0][i]), F::decode(samples[1][i]));
  };

  AffineGradients total{};
  if (!pieces.maps) {
    AffineGradientsOf<Real> sums{};
    held.for_each([&](const Place& place, const auto& samples) {
      CN_UNROLL
      for (int i = 0; i < F::kPack; ++i) {
        if (!contains(place.owned, i)) continue;
        spare_registers<F>();
        const WhiteSample<Real> sample = white(place, samples, i);
        accumulate(sums, sample.gradient, sample.value);
      }
    });
    total = rows.merge_along_rows(sums);
  }
  if (pieces.sums) {
    if (rows.reports()) pieces.sums[rows.sum_index()] = total;
    return;
  }
  const WhiteBackwardMap<Real>& map = rows.share([&] {
    if (pieces.maps) return pieces.maps[rows.place()];
    return finish_white_backward<Real>(job, rows.row(), total);
  })[rows.slot()];
  held.for_each([&](const Place& place, const auto& samples) {
    dx.store(place, F::pack(encode_each<F>([&](int i) {
               const WhiteSample<Real> sample = white(place, samples, i);
               return multiply_add(map.from_gradient, sample.gradient,
                                   evaluate(map.from_white, sample.value));
             })));
  });
}

template <class Real>
void walk(const RowWave& wave, const RowBackwardJob& job, const ParameterTable<Real>& table,
          const Pieces<AffineGradients, WhiteBackwardMap<Real>>& pieces, cudaStream_t stream) {
  with_rows<Real>(wave, job.geometry, [&](auto rows) {
    launch(rows_backward_kernel<typename decltype(rows)::Type>, wave.blocks(), stream, wave, job,
           table, pieces);
  });
}

template void walk(const RowWave&, const RowBackwardJob&, const ParameterTable<float>&,
                   const Pieces<AffineGradients, WhiteBackwardMap<float>>&, cudaStream_t);
template void walk(const RowWave&, const RowBackwardJob&, const ParameterTable<double>&,
                   const Pieces<AffineGradients, WhiteBackwardMap<double>>&, cudaStream_t);

}  // namespace complexnorm::cuda
