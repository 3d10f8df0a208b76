// The forward of rows.
#include "cuda/apply.cuh"
#include "cuda/moments.cuh"
#include "cuda/row_phases.h"
#include "cuda/rows.cuh"

namespace complexnorm::cuda {

// With the arithmetic on samples in T. Valid in the threads that report.
template <class T, class F>
CN_DEVICE SummedBlock sum_offsets(const Rows<F>& rows, const HeldPacks<F, 1>& held,
                                  const Vec2<typename F::Real>& pivot,
                                  const Vec2<typename F::Real>* pivots) {
  OffsetSums<T> sums{};
  held.for_each([&](const Place& place, const auto& samples) {
    add_offsets<F>(sums, place, samples[0], cast<T>(pivot));
  });
  const OffsetSums<double> total = rows.merge_along_rows(in_float64(sums));
  if (!rows.reports()) return {};
  return {total, to_moments(total, cast<double>(pivots[threadIdx.x]), rows.length())};
}

// As for cells, 16-bit data is summed in float64 only where float32 is not accurate enough.
template <class F>
CN_DEVICE Moments reduce_moments(const Rows<F>& rows, const HeldPacks<F, 1>& held,
                                 const Vec2<typename F::Real>& pivot) {
  __shared__ Vec2<typename F::Real> pivots[kMostBlockRows];
  if (rows.leads_row()) pivots[rows.slot()] = pivot;
  if constexpr (sizeof(typename F::Stored) > 2) {
    return sum_offsets<double>(rows, held, pivot, pivots).moments;
  } else {
    const SummedBlock quick = sum_offsets<float>(rows, held, pivot, pivots);
    const bool fails = rows.reports() && !is_accurate_in_float32(quick.offsets, quick.moments);
    if (!__syncthreads_or(fails)) return quick.moments;
    const SummedBlock exact = sum_offsets<double>(rows, held, pivot, pivots);
    if (fails) return exact.moments;
    return quick.moments;
  }
}

template <class F, class Real = typename F::Real>
__global__ void __launch_bounds__(kThreads, kResidentBlocksWithAlgebra)
    rows_forward_kernel(const RowWave wave, const RowForwardJob job,
                        const ParameterTable<Real> table,
                        const Pieces<Moments, Centring<Real>> pieces) {
  const Rows<F> rows(wave, blockIdx.x);
  const Operand<F> x = rows.operand(job.input), y = rows.operand(job.output);
  HeldPacks<F, 1> held(rows.packs(y), {{x}});
  // No load moves across this. Otherwise nvcc may wait for the pivot between the samples' loads.
  __syncwarp();
  const Vec2<Real> pivot = x.sample_of_first_row(0);
  const auto parameters = rows.parameters(job.parameters, table);
  held.load_scalars();

  const Moments total = pieces.maps ? Moments{} : reduce_moments(rows, held, pivot);
  if (pieces.sums) {
    if (rows.reports()) pieces.sums[rows.sum_index()] = total;
    return;
  }
  const Centring<Real>& row = rows.share([&] {
    if (pieces.maps) return pieces.maps[rows.place()];
    return cast<Real>(finish_forward<Real>(job, rows.row(), total));
  })[rows.slot()];
  held.for_each([&](const Place& place, const auto& samples) {
    y.store(place, F::pack(encode_each<F>([&](int i) {
              return evaluate(parameters.at(place.start + i),
                              whiten(row, F::decode(samples[0][i])));
            })));
  });
}

template <class Real>
void walk(const RowWave& wave, const RowForwardJob& job, const ParameterTable<Real>& table,
          const Pieces<Moments, Centring<Real>>& pieces, cudaStream_t stream) {
  with_format<Real>(job.geometry, [&](auto format) {
    launch(rows_forward_kernel<decltype(format)>, wave.blocks(), stream, wave, job, table, pieces);
  });
}

template void walk(const RowWave&, const RowForwardJob&, const ParameterTable<float>&,
                   const Pieces<Moments, Centring<float>>&, cudaStream_t);
template void walk(const RowWave&, const RowForwardJob&, const ParameterTable<double>&,
                   const Pieces<Moments, Centring<double>>&, cudaStream_t);

}  // namespace complexnorm::cuda
