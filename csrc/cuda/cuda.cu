// Runs the three phases of a call: in one launch or in up to three, unless scratch is limited.
#include "cuda/cuda.h"

#include <algorithm>

#include "cuda/phases.h"
#include "cuda/tiling.h"

namespace complexnorm::cuda {
namespace {

// Keeps every grid below CUDA's limit of 2^31 - 1 blocks: with this many channels, each one
// gets a single block.
constexpr int64_t kMostChannelsPerWave = 1 << 30;

// Calls run_wave(wave, sums, maps) on as many channels at a time as the scratch limit allows.
// Waves can share scratch because the stream runs one after another.
template <class Sum, class Map, class RunWave>
void for_each_wave(const Tiling& tiling, bool reduces, ScratchGuard& scratch, RunWave run_wave) {
  const Geometry& geometry = tiling.geometry;
  const int64_t sums_per_channel = reduces ? tiling.sums_per_channel : 0;
  const int64_t most = scratch.channels_that_fit(std::min(geometry.channels, kMostChannelsPerWave),
                                                 sums_per_channel * sizeof(Sum) + sizeof(Map));
  // One allocation for both, as each costs about as much as a launch.
  static_assert(sizeof(Sum) % alignof(Map) == 0);
  const int64_t sum_bytes = most * sums_per_channel * sizeof(Sum);
  char* const memory = scratch.take<char>(sum_bytes + most * sizeof(Map));
  for (int64_t first = 0; first < geometry.channels; first += most) {
    run_wave(make_wave(tiling, first, std::min(most, geometry.channels - first)),
             sum_bytes ? reinterpret_cast<Sum*>(memory) : nullptr,
             reinterpret_cast<Map*>(memory + sum_bytes));
  }
}

Wave all_channels(const Tiling& tiling) { return make_wave(tiling, 0, tiling.geometry.channels); }

template <class Real>
void run_phases(const MomentsJob& job, const Tiling& tiling, cudaStream_t stream,
                ScratchGuard& scratch) {
  struct NoMap {};
  for_each_wave<Moments, NoMap>(tiling, true, scratch, [&](const Wave& wave, auto* sums, auto*) {
    reduce<Real>(wave, job.input, sums, stream);
    finish(wave, job, sums, stream);
  });
}

template <class Real>
void run_phases(const ForwardJob& job, const Tiling& tiling, cudaStream_t stream,
                ScratchGuard& scratch) {
  if (tiling.is_fused()) return run_fused<Real>(all_channels(tiling), job, stream);
  for_each_wave<Moments, ForwardMap<Real>>(tiling, job.reduces(), scratch,
                                           [&](const Wave& wave, auto* sums, auto* maps) {
                                             if (job.reduces())
                                               reduce<Real>(wave, job.input, sums, stream);
                                             finish(wave, job, sums, maps, stream);
                                             apply(wave, job, maps, stream);
                                           });
}

template <class Real>
void run_phases(const BackwardJob& job, const Tiling& tiling, cudaStream_t stream,
                ScratchGuard& scratch) {
  if (tiling.is_fused() && job.grad_input) {
    run_fused<Real>(all_channels(tiling), job, stream);
    return add_up_shared_slope(job, stream);
  }
  for_each_wave<GradientSums<double>, BackwardMap<Real>>(
      tiling, job.reduces(), scratch, [&](const Wave& wave, auto* sums, auto* maps) {
        if (job.reduces()) reduce<Real>(wave, job, sums, stream);
        finish(wave, job, sums, maps, stream);
        if (job.grad_input) apply(wave, job, maps, stream);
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
