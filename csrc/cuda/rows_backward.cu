// The gradient of the rows' input.
#include "cuda/accumulator.cuh"
#include "cuda/apply.cuh"
#include "cuda/row_phases.h"
#include "cuda/rows.cuh"

namespace complexnorm::cuda {

// The result is valid in the threads that report. The whole block calls it.
template <class F, class Real = typename F::Real>
CN_DEVICE AffineGradients reduce_gradient(const Rows<F>& rows, const HeldPacks<F, 2>& held,
                                          const Centring<Real>& centred,
                                          const typename Rows<F>::RowParameters& parameters) {
  AffineGradientsOf<Real> sums{};
  held.for_each([&](const Place& place, const auto& samples) {
    CN_UNROLL
    for (int i = 0; i < F::kPack; ++i) {
      if (!contains(place.owned, i)) continue;
      spare_registers<F>();
      accumulate(sums,
                 through_weight(parameters.at(place.start + i).matrix, F::decode(samples[0][i])),
                 whiten(centred, F::decode(samples[1][i])));
    }
  });
  return rows.merge_along_rows(in_float64(sums));
}

template <class F, class Real = typename F::Real>
__global__ void __launch_bounds__(kThreads, kResidentBlocksWithAlgebra)
    rows_backward_kernel(const RowWave wave, const RowBackwardJob job,
                         const ParameterTable<Real> table,
                         const Pieces<AffineGradients, RowBackwardMap<Real>> pieces) {
  const Rows<F> rows(wave, blockIdx.x);
  const Operand<F> dx = rows.operand(job.grad_input);
  HeldPacks<F, 2> held(rows.packs(dx), {{rows.operand(job.grad_output), rows.operand(job.input)}});
  const auto parameters = rows.parameters(job.parameters, table);
  held.load_scalars();

  const Centring<Real>* centrings = nullptr;
  AffineGradients total{};
  if (!pieces.maps) {
    centrings = rows.share([&] { return cast<Real>(saved_centring<Real>(job, rows.row())); });
    total = reduce_gradient(rows, held, centrings[rows.slot()], parameters);
  }
  if (pieces.sums) {
    if (rows.reports()) pieces.sums[rows.sum_index()] = total;
    return;
  }
  const RowBackwardMap<Real>& map = rows.share([&] {
    if (pieces.maps) return pieces.maps[rows.place()];
    const Mat2<double> r = as_matrix(saved_statistics(job, rows.row()).whitening);
    const WhiteBackwardMap<double> white = white_backward_map(job, r, total);
    // The samples leave no registers to derive the centring again, or even to fetch it earlier.
    asm volatile("" ::: "memory");
    return cast<Real>(backward_map(white, cast<double>(centrings[threadIdx.x])));
  })[rows.slot()];
  held.for_each([&](const Place& place, const auto& samples) {
    dx.store(place, F::pack(encode_each<F>([&](int i) {
               return backward_sample(map, parameters.at(place.start + i).matrix,
                                      F::decode(samples[0][i]), F::decode(samples[1][i]));
             })));
  });
}

template <class Real>
void walk(const RowWave& wave, const RowBackwardJob& job, const ParameterTable<Real>& table,
          const Pieces<AffineGradients, RowBackwardMap<Real>>& pieces, cudaStream_t stream) {
  with_format<Real>(job.geometry, [&](auto format) {
    launch(rows_backward_kernel<decltype(format)>, wave.blocks(), stream, wave, job, table, pieces);
  });
}

template void walk(const RowWave&, const RowBackwardJob&, const ParameterTable<float>&,
                   const Pieces<AffineGradients, RowBackwardMap<float>>&, cudaStream_t);
template void walk(const RowWave&, const RowBackwardJob&, const ParameterTable<double>&,
                   const Pieces<AffineGradients, RowBackwardMap<double>>&, cudaStream_t);

}  // namespace complexnorm::cuda
