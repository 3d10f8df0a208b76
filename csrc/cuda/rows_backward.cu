// Layer norm's backward. A block takes a tile: every n-th chunk, if there are n tiles. For each it
// sums along the rows, stores the input's gradient, and then, from cache, sums down the columns for
// the parameters' gradients.
#include <algorithm>

#include "core/gradient_terms.h"
#include "cuda/accumulator.cuh"
#include "cuda/apply.cuh"
#include "cuda/cuda.h"
#include "cuda/rows.cuh"

namespace complexnorm::cuda {

// Where rows are shorter than the block, its threads sum several slices of a chunk's rows at once.
// Each slice of each tile leaves one term for each column.
struct Tiles {
  int64_t first, count;  // of this launch, and of all
  int slice_width;       // a power of two

  CN_INLINE int slices() const { return kThreads / slice_width; }
};

template <class F, class Real = typename F::Real>
CN_DEVICE void store_input_gradient(const Rows<F>& order, const RowBackwardJob& job,
                                    const ParameterTable<Real>& table,
                                    const Centring<Real>& centred) {
  const Operand<F> g = order.operand(job.grad_output), x = order.operand(job.input);
  __shared__ AffineGradients per_thread[kThreads];
  Accumulator<AffineGradientsOf, Real> accumulator(per_thread[threadIdx.x]);
  PackReader<Rows<F>, 2>(order, g, {{g, x}}).for_each([&](const Place& place, const auto& samples) {
    accumulator.template add<F::kPack>([&](AffineGradientsOf<Real>& sums) {
      CN_UNROLL
      for (int i = 0; i < F::kPack; ++i) {
        if (!contains(place.owned, i)) continue;
        spare_registers<F>();
        accumulate(sums, through_weight(table.weight(place.start + i), F::decode(samples[0][i])),
                   whiten(centred, F::decode(samples[1][i])));
      }
    });
  });
  const AffineGradients total = merge_across_block(accumulator.total(), order.width(), per_thread);

  const RowBackwardMap<Real>& map = share_per_slot(
      order, [&] { return cast<Real>(finish_backward<Real>(job, order.row(), total)); });
  const Operand<F> dx = order.operand(job.grad_input);
  PackReader<Rows<F>, 2>(order, dx, {{g, x}})
      .for_each([&](const Place& place, const auto& samples) {
        dx.store(place, F::pack(encode_each<F>([&](int i) {
                   return backward_sample(map, table.weight(place.start + i),
                                          F::decode(samples[0][i]), F::decode(samples[1][i]));
                 })));
      });
}

// A thread has the same columns and slice in every chunk, so nobody else touches its terms. The
// tiling leaves it at most kTermsPerFlush rows.
template <class F, class Real = typename F::Real>
CN_DEVICE void add_to_terms(const Rows<F>& order, const RowBackwardJob& job, const Tiles& tiles,
                            const Centring<Real>* centrings, const GradientTerms& terms,
                            bool starts_tile) {
  const int slice = threadIdx.x / tiles.slice_width, columns = int(job.geometry.channels);
  const int64_t term = (int64_t{blockIdx.x} * tiles.slices() + slice) * columns;
  for (int column = threadIdx.x % tiles.slice_width; column < columns; column += kThreads) {
    AffineGradientsOf<Real> recent{};
    for (int r = slice; r < order.count(); r += tiles.slices()) {
      const auto sample = [&](const View& view) {
        return Operand<F>(view, (order.first_row() + r) * view.outer_stride)
            .sample_of_first_row(column);
      };
      accumulate(recent, sample(job.grad_output), whiten(centrings[r], sample(job.input)));
    }
    const auto fields = bit_cast<Array<Real, kNumbersPerColumn>>(recent);
    CN_UNROLL
    for (int field = 0; field < kNumbersPerColumn; ++field) {
      double& sum = terms.field(field)[term + column];
      sum = (starts_tile ? 0 : sum) + fields[field];
    }
  }
}

template <class F>
__global__ void __launch_bounds__(kThreads, kResidentBlocksWithAlgebra)
    rows_backward_kernel(const RowTiling tiling, const Tiles tiles, const RowBackwardJob job,
                         const ParameterTable<typename F::Real> table, const GradientTerms terms) {
  using Real = typename F::Real;
  const int64_t tile = tiles.first + blockIdx.x;
  for (int64_t chunk = tile; chunk < tiling.chunks; chunk += tiles.count) {
    const Rows<F> order(tiling, chunk);
    const Centring<Real>& own =
        share_per_slot(order, [&] { return cast<Real>(saved_centring<Real>(job, order.row())); });
    if (job.grad_input) store_input_gradient(order, job, table, own);
    if (job.gradients) add_to_terms(order, job, tiles, &own - order.slot(), terms, chunk == tile);
    __syncthreads();
  }
}

// As many as a large card holds at once. Fewer if their terms would exceed a quarter of the tensor.
constexpr int64_t kMostTiles = 256;

template <class Real>
void run_rows(const RowBackwardJob& job, cudaStream_t stream, ScratchGuard& scratch) {
  const RowTiling tiling(job.geometry);
  Parameters weight;
  if (job.grad_input) weight.weights = job.parameters.weights;
  const auto table = ParameterTable<Real>::of(weight, tiling.columns, stream, scratch);
  Tiles tiles{0, tiling.chunks,
              std::max(kWarpSize, power_of_two_at_least(tiling.columns, kThreads))};
  const auto launch_tiles = [&](int64_t count, const GradientTerms& terms) {
    with_format<Real>(job.geometry, [&](auto format) {
      launch(rows_backward_kernel<decltype(format)>, count, stream, tiling, tiles, job, table,
             terms);
    });
  };
  if (!job.gradients) return launch_tiles(tiles.count, {});

  const int64_t bytes_per_slice = GradientTerms::kFields * sizeof(double) * tiling.columns;
  const int64_t slices = tiles.slices(), bytes_per_tile = slices * bytes_per_slice;
  tiles.count = std::clamp<int64_t>(job.geometry.bytes() / (4 * bytes_per_tile), 1,
                                    std::min(tiling.chunks, kMostTiles));
  const int64_t most = scratch.how_many_fit(tiles.count, bytes_per_tile + bytes_per_slice);
  const CellRange largest{0, most * slices, 0, tiling.columns};
  double* const memory = scratch.take<double>(GradientTerms::doubles_for(largest));
  for (; tiles.first < tiles.count; tiles.first += most) {
    const int64_t count = std::min(most, tiles.count - tiles.first);
    const CellRange wave{tiles.first * slices, count * slices, 0, tiling.columns};
    const GradientTerms terms(job.gradients, wave, largest, tiles.count * slices, memory);
    launch_tiles(count, terms);
    add_up(terms, stream);
  }
}

void run(const RowBackwardJob& job, cudaStream_t stream, ScratchGuard& scratch) {
  if (!job.grad_input && !job.gradients) return;
  job.geometry.dtype == DType::kFloat64 ? run_rows<double>(job, stream, scratch)
                                        : run_rows<float>(job, stream, scratch);
}

}  // namespace complexnorm::cuda
