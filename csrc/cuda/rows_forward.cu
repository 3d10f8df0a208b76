// The forward of rows.
#include "cuda/apply.cuh"
#include "cuda/moments.cuh"
#include "cuda/row_phases.h"
#include "cuda/rows.cuh"

namespace complexnorm::cuda {

// Near enough to the row's mean that taking out the rest cancels nothing.
template <class Rows, class Held, class F = typename Rows::Format>
CN_DEVICE Vec2<float> rough_mean(const Rows& rows, const Held& held) {
  SampleSum sum{};
  held.for_each([&](const Place&, const auto& samples) {
    CN_UNROLL
    for (int i = 0; i < F::kPack; ++i) sum.value = sum.value + F::decode(samples[0][i]);
  });
  return (1.f / float(rows.length())) * rows.merge_for_all(sum).value;
}

// With the arithmetic on samples in T. Valid in the threads that report.
template <class T, class Rows, class Held>
CN_DEVICE SummedBlock sum_offsets(const Rows& rows, const Held& held, const Vec2<T>& pivot) {
  __shared__ Vec2<T> pivots[kMostBlockRows];
  if (rows.leads_row()) pivots[rows.slot()] = pivot;
  OffsetSums<T> sums{};
  held.for_each([&](const Place& place, const auto& samples) {
    add_offsets<typename Rows::Format>(sums, place, samples[0], pivot);
  });
  const OffsetSums<double> total = rows.merge_along_rows(sums);
  if (!rows.reports()) return {};
  return {total, to_moments(total, cast<double>(pivots[threadIdx.x]), rows.length())};
}

// As for cells, narrower data is summed in float64 only where float32 is not accurate enough.
template <class Rows, class Held, class F>
CN_DEVICE Moments reduce_moments(const Rows& rows, const Held& held, const Operand<F>& x) {
  const auto exact = [&] { return sum_offsets(rows, held, cast<double>(x.sample(0, 0))).moments; };
  if constexpr (std::is_same_v<typename F::Real, double>) {
    return exact();
  } else {
    const SummedBlock quick = sum_offsets(rows, held, rough_mean(rows, held));
    const bool fails =
        rows.reports() && !is_accurate_in_float32(quick.offsets, quick.moments, F::kIs16Bit);
    if (!__syncthreads_or(fails)) return quick.moments;
    const Moments again = exact();
    if (fails) return again;
    return quick.moments;
  }
}

template <class Rows, class Real = typename Rows::Real>
__global__ void __launch_bounds__(kThreads, kResidentBlocksWithAlgebra)
    rows_forward_kernel(const RowWave wave, const RowForwardJob job,
                        const ParameterTable<Real> table,
                        const Pieces<Moments, Centring<Real>> pieces) {
  using F = typename Rows::Format;
  const Rows rows(wave, blockIdx.x);
  const Operand<F> x = rows.operand(job.input), y = rows.operand(job.output);
  typename Rows::template Held<1> held(rows.packs(y), {{x}});
  const auto parameters = rows.parameters(job.parameters, table);
  held.load_scalars();

  const Moments total = pieces.maps ? Moments{} : reduce_moments(rows, held, x);
  if (pieces.sums) {
    if (rows.reports()) pieces.sums[rows.sum_index()] = total;
    return;
  }
  const Centring<Real> row = rows.share([&] {
    if (pieces.maps) return pieces.maps[rows.place()];
    return cast<Real>(finish_forward<Real>(job, rows.row(), total));
  })[rows.slot()];
  held.for_each([&](const Place& place, const auto& samples) {
    y.store(place, F::pack(encode_each<F>([&](int i) {
              const ColumnParameters<Real> column = parameters.at(place, i);
              const Vec2<Real> result =
                  evaluate(column.affine, whiten(row, F::decode(samples[0][i])));
              return parameters.is_activated() ? leak(result, column.slope) : result;
            })));
  });
}

template <class Real>
void walk(const RowWave& wave, const RowForwardJob& job, const ParameterTable<Real>& table,
          const Pieces<Moments, Centring<Real>>& pieces, cudaStream_t stream) {
  with_rows<Real>(wave, job.geometry, [&](auto rows) {
    launch(rows_forward_kernel<typename decltype(rows)::Type>, wave.blocks(), stream, wave, job,
           table, pieces);
  });
}

template void walk(const RowWave&, const RowForwardJob&, const ParameterTable<float>&,
                   const Pieces<Moments, Centring<float>>&, cudaStream_t);
template void walk(const RowWave&, const RowForwardJob&, const ParameterTable<double>&,
                   const Pieces<Moments, Centring<double>>&, cudaStream_t);

}  // namespace complexnorm::cuda
