// Runs the three phases of a call: in one launch or in a few, and wave by wave if scratch is
// limited.
#include "cuda/cuda.h"

#include <utility>

#include "cuda/phases.h"
#include "cuda/tiling.h"

namespace complexnorm::cuda {
namespace {

// Keeps every grid below CUDA's limit of 2^31 - 1 blocks: with this many cells, each one gets a
// single block.
constexpr int64_t kMostCellsPerWave = 1 << 30;

// What a wave needs, for the largest that the limit allows. Waves can share it because the stream
// runs one after another. What is not needed is null.
template <class Sum, class Share, class Map>
struct WaveScratch {
  WaveScratch(const Tiling& tiling, bool reduces, bool has_terms, ScratchGuard& scratch) {
    const int64_t sum_bytes = reduces ? tiling.sums_per_cell * sizeof(Sum) : 0;
    const int64_t share_bytes = reduces && tiling.geometry.set_channels > 1 ? sizeof(Share) : 0;
    const int64_t bytes = sum_bytes + share_bytes + sizeof(Map);
    largest = largest_wave(tiling.geometry, bytes + (has_terms ? GradientTerms::kBytesPerTerm : 0),
                           kMostCellsPerWave, scratch);
    // One allocation for all, as each costs about as much as a launch.
    const int64_t cells = largest.cells();
    const int64_t term_bytes = has_terms ? GradientTerms::doubles_for(largest) * sizeof(double) : 0;
    char* next = scratch.take<char>(term_bytes + cells * bytes);
    const auto take = [&](int64_t size) -> void* {
      return size ? std::exchange(next, next + size) : nullptr;
    };
    terms = static_cast<double*>(take(term_bytes));
    sums = static_cast<Sum*>(take(cells * sum_bytes));
    shares = static_cast<Share*>(take(cells * share_bytes));
    maps = static_cast<Map*>(take(cells * sizeof(Map)));
  }

  CellRange largest;
  double* terms;
  Sum* sums;
  Share* shares;
  Map* maps;
};

Wave all_cells(const Tiling& tiling) {
  return make_wave(tiling, {0, tiling.geometry.batches, 0, tiling.geometry.channels});
}

template <class Real>
void run_phases(const MomentsJob& job, const Tiling& tiling, cudaStream_t stream,
                ScratchGuard& scratch) {
  struct NoMap {};
  const WaveScratch<Moments, Moments, NoMap> memory(tiling, true, false, scratch);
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
  const WaveScratch<Moments, Moments, ForwardMap<Real>> memory(tiling, job.reduces(), false,
                                                               scratch);
  for_each_wave(job.geometry, memory.largest, [&](const CellRange& cells) {
    const Wave wave = make_wave(tiling, cells);
    if (job.reduces()) reduce<Real>(wave, job.input, memory.sums, stream);
    finish(wave, job, memory.sums, memory.shares, memory.maps, stream);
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
  const WaveScratch<GradientSums<double>, AffineGradients, BackwardMap<Real>> memory(
      tiling, job.reduces(), job.sums_over_batches(), scratch);
  for_each_wave(job.geometry, memory.largest, [&](const CellRange& cells) {
    const Wave wave = make_wave(tiling, cells);
    if (job.reduces()) reduce<Real>(wave, job, memory.sums, stream);
    if (job.sums_over_batches()) {
      const GradientTerms terms(job.gradients, cells, memory.largest, job.geometry.batches,
                                memory.terms);
      BackwardJob into_terms = job;
      into_terms.gradients = terms.as_gradients();
      finish(wave, into_terms, memory.sums, memory.shares, memory.maps, stream);
      add_up(terms, stream);
    } else {
      finish(wave, job, memory.sums, memory.shares, memory.maps, stream);
    }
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
  run_in_precision(job, stream, scratch);
}

void run(const BackwardJob& job, cudaStream_t stream, ScratchGuard& scratch) {
  if (job.geometry.channels == 0) return add_up_shared_slope(job, stream);  // which is then zero
  run_in_precision(job, stream, scratch);
}

std::vector<int> architectures() {
  std::vector<int> list = {__CUDA_ARCH_LIST__};
  for (int& architecture : list) architecture /= 10;
  return list;
}

}  // namespace complexnorm::cuda
