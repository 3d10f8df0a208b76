// The engine of cells. It runs the three phases of a call: in one launch or in a few, and wave by
// wave if scratch is limited.
#include "cuda/cuda.h"

#include <type_traits>
#include <utility>

#include "cuda/phases.h"
#include "cuda/tiling.h"

namespace complexnorm::cuda {
namespace {

// The threads that share the terms of a channel's parameter gradients, or none without such terms.
// Each adds at most 16, until they are a whole block.
int term_lanes(const BackwardJob& job) {
  return job.sums_over_batches()
             ? power_of_two_at_least(ceil_div(job.geometry.batches, 16), kThreads)
             : 0;
}

// What a wave needs, for the largest that the limit allows. Waves can share it because the stream
// runs one after another. What is not needed is null.
template <class Sum, class Map>
struct WaveScratch {
  WaveScratch(const Tiling& tiling, bool reduces, ScratchGuard& scratch, int lanes = 0) {
    const bool pools =
        std::is_same_v<Sum, GradientSums<double>> && tiling.geometry.set_channels > 1;
    const int64_t sum_bytes = reduces ? tiling.sums_per_cell * sizeof(Sum) : 0;
    const int64_t share_bytes = reduces && pools ? sizeof(AffineGradients) : 0;
    const int64_t bytes = sum_bytes + share_bytes + sizeof(Map);
    const auto wave_with = [&](int64_t term_bytes) {
      return largest_wave(tiling.geometry, bytes + term_bytes, kMostCellsPerWave, scratch);
    };
    // The lanes' sums weigh no more than the terms, if a wave has a batch for each lane.
    largest = wave_with(lanes ? GradientTerms::bytes_per_term() : 0);
    if (largest.batches < lanes) largest = wave_with(GradientTerms::bytes_per_term(lanes));

    // One allocation for all, as each costs about as much as a launch.
    const int64_t cells = largest.cells();
    const int64_t term_bytes =
        lanes ? GradientTerms::doubles_for(largest, lanes) * sizeof(double) : 0;
    char* next = scratch.take<char>(term_bytes + cells * bytes);
    const auto take = [&](int64_t size) -> void* {
      return size ? std::exchange(next, next + size) : nullptr;
    };
    terms = static_cast<double*>(take(term_bytes));
    sums = static_cast<Sum*>(take(cells * sum_bytes));
    shares = static_cast<AffineGradients*>(take(cells * share_bytes));
    maps = static_cast<Map*>(take(cells * sizeof(Map)));
  }

  CellRange largest;
  double* terms;
  Sum* sums;
  AffineGradients* shares;
  Map* maps;
};

Wave all_cells(const Tiling& tiling) {
  return make_wave(tiling, {0, tiling.geometry.batches, 0, tiling.geometry.channels});
}

template <class Real>
void run_phases(const MomentsJob& job, const Tiling& tiling, cudaStream_t stream,
                ScratchGuard& scratch) {
  struct NoMap {};
  const WaveScratch<Moments, NoMap> memory(tiling, true, scratch);
  for_each_wave(job.geometry, memory.largest, [&](const CellRange& cells) {
    const Wave wave = make_wave(tiling, cells);
    reduce<Real>(wave, job.input, memory.sums, stream);
    finish(wave, job, memory.sums, stream);
  });
}

template <class Real>
void run_phases(const ForwardJob& job, const Tiling& tiling, cudaStream_t stream,
                ScratchGuard& scratch) {
  if (tiling.is_fused()) return run_fused<Real>(all_cells(tiling), job, stream);
  const WaveScratch<Moments, ForwardMap<Real>> memory(tiling, job.reduces(), scratch);
  for_each_wave(job.geometry, memory.largest, [&](const CellRange& cells) {
    const Wave wave = make_wave(tiling, cells);
    if (job.reduces()) reduce<Real>(wave, job.input, memory.sums, stream);
    finish(wave, job, memory.sums, memory.maps, stream);
    apply(wave, job, memory.maps, stream);
  });
}

template <class Real>
void run_phases(const BackwardJob& job, const Tiling& tiling, cudaStream_t stream,
                ScratchGuard& scratch) {
  if (tiling.is_fused() && job.grad_input && !job.sums_over_batches()) {
    run_fused<Real>(all_cells(tiling), job, stream);
    return add_up_shared_slope(job, stream);
  }
  const int lanes = term_lanes(job);
  const WaveScratch<GradientSums<double>, BackwardMap<Real>> memory(tiling, job.reduces(), scratch,
                                                                    lanes);
  for_each_wave(job.geometry, memory.largest, [&](const CellRange& cells) {
    const Wave wave = make_wave(tiling, cells);
    if (job.reduces()) reduce<Real>(wave, job, memory.sums, stream);
    GradientTerms terms;
    if (lanes)
      terms = {job.gradients, cells, memory.largest, job.geometry.batches, memory.terms, lanes};
    finish(wave, job, memory.sums, memory.shares, terms, memory.maps, stream);
    if (job.grad_input) apply(wave, job, memory.maps, stream);
  });
  if (!job.grad_input) add_up_shared_slope(job, stream);
}

template <class Job>
void run_in_precision(const Job& job, cudaStream_t stream, ScratchGuard& scratch) {
  if (job.geometry.channels == 0) return;
  const Tiling tiling(job.geometry);
  job.geometry.dtype == DType::kFloat64 ? run_phases<double>(job, tiling, stream, scratch)
                                        : run_phases<float>(job, tiling, stream, scratch);
}

}  // namespace

void run(const MomentsJob& job, cudaStream_t stream, ScratchGuard& scratch) {
  run_in_precision(job, stream, scratch);
}

void run(const ForwardJob& job, cudaStream_t stream, ScratchGuard& scratch) {
  if (!try_as_rows(job, stream, scratch)) run_in_precision(job, stream, scratch);
}

void run(const BackwardJob& job, cudaStream_t stream, ScratchGuard& scratch) {
  // Without channels, a shared slope's gradient is still to be set to zero.
  if (job.geometry.channels == 0 || try_as_rows(job, stream, scratch))
    return add_up_shared_slope(job, stream);
  run_in_precision(job, stream, scratch);
}

std::vector<int> architectures() {
  std::vector<int> list = {__CUDA_ARCH_LIST__};
  for (int& architecture : list) architecture /= 10;
  return list;
}

}  // namespace complexnorm::cuda
