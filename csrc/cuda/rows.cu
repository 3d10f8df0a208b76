// The engine of rows: scratch, waves, and the order of its launches.
#include <algorithm>
#include <initializer_list>
#include <optional>

#include "core/groups_as_rows.h"
#include "cuda/cuda.h"
#include "cuda/parameter_table.cuh"
#include "cuda/partial_sums.cuh"
#include "cuda/phases.h"
#include "cuda/row_phases.h"

namespace complexnorm::cuda {

template <class Real>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    parameter_table_kernel(const Parameters parameters, const ParameterTable<Real> table,
                           const int channels, const int pack) {
  const int c = blockIdx.x * kThreads + threadIdx.x;
  if (c < channels) table.fill(c, pack, parameters, c);
}

template <class Real>
ParameterTable<Real> ParameterTable<Real>::in_scratch(const RowTiling& tiling,
                                                      const Parameters& parameters,
                                                      cudaStream_t stream, ScratchGuard& scratch) {
  if (tiling.staged_channels > 0 || !has_any(parameters)) return {};
  const int channels = int(tiling.shape.channels()), tile = kWarpSize * tiling.pack;
  const int64_t places = ceil_div(channels, tile) * tile;
  const int64_t bytes = sizeof(Weight) + sizeof(Bias) + (parameters.activated ? sizeof(Real) : 0);
  auto* const weights = reinterpret_cast<Weight*>(scratch.take<char>(places * bytes));
  auto* const biases = reinterpret_cast<Bias*>(weights + places);
  const ParameterTable table{
      weights, biases, parameters.activated ? reinterpret_cast<Real*>(biases + places) : nullptr};
  launch(parameter_table_kernel<Real>, ceil_div(channels, kThreads), stream, parameters, table,
         channels, tiling.pack);
  return table;
}

template <class Real, class Sum, class Job, class Map>
__global__ void __launch_bounds__(kThreads, kResidentBlocksWithAlgebra)
    finish_rows_kernel(const PartialSums<Sum> rows, const int64_t first, const Job job, Map* maps) {
  rows.for_each_total([&](int64_t place, const Sum& total) {
    if constexpr (std::is_same_v<Job, RowForwardJob>) {
      maps[place] = cast<Real>(finish_forward<Real>(job, OneChannel{first + place}, total));
    } else {
      maps[place] = finish_white_backward<Real>(job, OneChannel{first + place}, total);
    }
  });
}

namespace {

// Walks all rows: in one launch, or in three for each wave of rows in pieces.
template <class Real, class Sum, class Map>
class RowWaves {
 public:
  RowWaves(const RowTiling& tiling, bool reduces, const ScratchGuard& scratch)
      : tiling_(tiling),
        row_bytes_(tiling.pieces * sizeof(Sum) + sizeof(Map)),
        most_(reduces && tiling.pieces > 1 ? scratch.how_many_fit(tiling.shape.rows(), row_bytes_)
                                           : 0) {}

  int64_t scratch_bytes() const { return most_ * row_bytes_; }

  template <class Job>
  void run(const Job& job, const ParameterTable<Real>& table, void* memory,
           cudaStream_t stream) const {
    const int64_t rows = tiling_.shape.rows();
    if (most_ == 0) return walk<Real>({tiling_, 0, rows}, job, table, {}, stream);
    Sum* const sums = static_cast<Sum*>(memory);
    Map* const maps = reinterpret_cast<Map*>(sums + most_ * tiling_.pieces);
    for (int64_t first = 0; first < rows; first += most_) {
      const RowWave wave{tiling_, first, std::min(most_, rows - first)};
      const PartialSums<Sum> partial(sums, wave.count, 1, tiling_.pieces);
      walk<Real>(wave, job, table, {sums, nullptr}, stream);
      launch(finish_rows_kernel<Real, Sum, Job, Map>, partial.blocks, stream, partial, first, job,
             maps);
      walk<Real>(wave, job, table, {nullptr, maps}, stream);
    }
  }

 private:
  const RowTiling& tiling_;
  const int64_t row_bytes_, most_;
};

template <class Real>
void run_rows(const RowForwardJob& job, const RowShape& shape, cudaStream_t stream,
              ScratchGuard& scratch) {
  const RowTiling tiling(shape, job.geometry, job.parameters, {job.input, job.output});
  const auto table = ParameterTable<Real>::in_scratch(tiling, job.parameters, stream, scratch);
  const RowWaves<Real, Moments, Centring<Real>> waves(tiling, /*reduces=*/true, scratch);
  waves.run(job, table, scratch.take<char>(waves.scratch_bytes()), stream);
}

template <class Real>
void run_rows(RowBackwardJob job, const RowShape& shape, cudaStream_t stream,
              ScratchGuard& scratch) {
  if (!job.parameters.activated) job.parameters.biases = {};
  const RowTiling tiling(shape, job.geometry, job.parameters,
                         {job.grad_output, job.input, job.grad_input});
  const auto table = ParameterTable<Real>::in_scratch(
      tiling, job.grad_input ? job.parameters : Parameters{}, stream, scratch);
  const RowWaves<Real, AffineGradients, WhiteBackwardMap<Real>> waves(tiling, bool(job.grad_input),
                                                                      scratch);

  const Tiling by_channels({shape.entries, shape.channels(), shape.inner, job.geometry.dtype,
                            job.geometry.interleaved, false},
                           /*has_row_statistics=*/true);
  const bool has_sums = job.gradients && by_channels.sums_per_cell > 1;
  const int64_t cell_bytes = has_sums ? by_channels.sums_per_cell * sizeof(ColumnSums<double>) : 0;
  const CellRange largest =
      largest_wave(by_channels.geometry, cell_bytes, kMostCellsPerWave, scratch);

  // The stream runs one after the other, so the two kinds of gradient share their scratch.
  void* const memory =
      scratch.take<char>(std::max(waves.scratch_bytes(), largest.cells() * cell_bytes));
  if (job.grad_input) waves.run(job, table, memory, stream);
  if (!job.gradients) return;
  for_each_wave(by_channels.geometry, largest, [&](const CellRange& cells) {
    reduce_parameter_gradients<Real>(make_wave(by_channels, cells), shape, job,
                                     static_cast<ColumnSums<double>*>(memory), stream);
  });
}

template <class Job>
void run_shaped(const Job& job, const RowShape& shape, cudaStream_t stream, ScratchGuard& scratch) {
  job.geometry.dtype == DType::kFloat64 ? run_rows<double>(job, shape, stream, scratch)
                                        : run_rows<float>(job, shape, stream, scratch);
}

RowShape of_layer_norm(const Geometry& geometry) {
  return {geometry.outer, 1, geometry.channels, 1};
}

// Runs `rows`, which is the group norm of this geometry, if each of its `views` has the groups of
// an entry back to back and a block can hold one.
template <class Job>
bool try_groups(const Geometry& geometry, Job& rows, std::initializer_list<View*> views,
                cudaStream_t stream, ScratchGuard& scratch) {
  const RowShape shape{geometry.batches, groups_of(geometry), geometry.set_channels,
                       geometry.inner};
  const bool fits = shape.columns() <= RowTiling::longest_piece(shape.columns(), geometry);
  if (geometry.outer != 1 || !fits || shape.channels() > kMostRowChannels) return false;
  for (View* view : views) {
    if (*view && view->channel_stride != geometry.inner * geometry.step()) return false;
    view->outer_stride = view->batch_stride;
  }
  run_shaped(rows, shape, stream, scratch);
  return true;
}

}  // namespace

void run(const RowForwardJob& job, cudaStream_t stream, ScratchGuard& scratch) {
  run_shaped(job, of_layer_norm(job.geometry), stream, scratch);
}

void run(const RowBackwardJob& job, cudaStream_t stream, ScratchGuard& scratch) {
  run_shaped(job, of_layer_norm(job.geometry), stream, scratch);
}

bool try_as_rows(const ForwardJob& job, cudaStream_t stream, ScratchGuard& scratch) {
  RowForwardJob rows = as_rows(job);
  return may_run_as_rows(job) &&
         try_groups(job.geometry, rows, {&rows.input, &rows.output}, stream, scratch);
}

bool try_as_rows(const BackwardJob& job, cudaStream_t stream, ScratchGuard& scratch) {
  RowBackwardJob rows = as_rows(job);
  return may_run_as_rows(job) &&
         try_groups(job.geometry, rows, {&rows.grad_output, &rows.input, &rows.grad_input}, stream,
                    scratch);
}

}  // namespace complexnorm::cuda
