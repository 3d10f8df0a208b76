// Layer norm's forward: all three phases of a chunk of rows in one block.
#include "cuda/apply.cuh"
#include "cuda/cuda.h"
#include "cuda/moments.cuh"
#include "cuda/rows.cuh"

namespace complexnorm::cuda {

template <class F>
__global__ void __launch_bounds__(kThreads, kResidentBlocksWithAlgebra)
    rows_forward_kernel(const RowTiling tiling, const RowForwardJob job,
                        const ParameterTable<typename F::Real> table) {
  using Real = typename F::Real;
  const Rows<F> order(tiling, blockIdx.x);
  const Moments total = job.replays ? Moments{} : reduce_moments(order, job.input);
  const Operand<F> y = order.operand(job.output);
  PackReader<Rows<F>, 1> reader(order, y, {{order.operand(job.input)}});
  const Centring<Real>& row = share_per_slot(
      order, [&] { return cast<Real>(finish_forward<Real>(job, order.row(), total)); });
  reader.for_each([&](const Place& place, const auto& samples) {
    y.store(place, F::pack(encode_each<F>([&](int i) {
              const Affine<Real> affine{table.weight(place.start + i), table.bias(place.start + i)};
              return evaluate(affine, whiten(row, F::decode(samples[0][i])));
            })));
  });
}

template <class Real>
void run_rows(const RowForwardJob& job, cudaStream_t stream, ScratchGuard& scratch) {
  const RowTiling tiling(job.geometry);
  const auto table = ParameterTable<Real>::of(job.parameters, tiling.columns, stream, scratch);
  with_format<Real>(job.geometry, [&](auto format) {
    launch(rows_forward_kernel<decltype(format)>, tiling.chunks, stream, tiling, job, table);
  });
}

void run(const RowForwardJob& job, cudaStream_t stream, ScratchGuard& scratch) {
  job.geometry.dtype == DType::kFloat64 ? run_rows<double>(job, stream, scratch)
                                        : run_rows<float>(job, stream, scratch);
}

}  // namespace complexnorm::cuda
