// The jobs whose answer depends on every channel. Each is one block, and so needs neither atomics
// nor memory that was cleared beforehand.
#include "core/finish.h"
#include "cuda/block.cuh"
#include "cuda/cuda.h"
#include "cuda/phases.h"
#include "cuda/shared_slope.cuh"

namespace complexnorm::cuda {

struct Verdict {
  unsigned holds;
};

CN_DEVICE Verdict merge(Verdict a, Verdict b) { return {a.holds & b.holds}; }

// Calls test(c) on every channel. The result is valid in thread 0, after all calls have ended.
template <class Test>
CN_DEVICE bool holds_for_all(int64_t channels, Test test) {
  Verdict verdict{true};
  for (int64_t c = threadIdx.x; c < channels; c += kThreads) verdict.holds &= test(c);
  __shared__ Verdict per_thread[kThreads];
  return merge_across_block(verdict, 1, per_thread).holds;
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks) update_kernel(const UpdateJob job) {
  if (!can_update(job.statistics[0])) return;
  const bool all_stored = holds_for_all(job.channels, [&](int64_t c) {
    return update(job.running, job.rule, OneChannel{c}, job.statistics[c]);
  });
  if (threadIdx.x == 0) job.rule.count_batch(all_stored);
}

__global__ void __launch_bounds__(kThreads, kResidentBlocksWithAlgebra)
    invertibility_kernel(const InvertibilityJob job) {
  const bool all_invertible =
      holds_for_all(job.channels, [&](int64_t c) { return is_invertible(job, OneChannel{c}); });
  if (threadIdx.x == 0) *job.all_invertible = all_invertible;
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    shared_slope_kernel(const SharedSlopeGradient gradient, const int64_t channels) {
  add_up(gradient, channels);
}

void add_up_shared_slope(const BackwardJob& job, cudaStream_t stream) {
  if (job.shared_slope)
    launch(shared_slope_kernel, 1, stream, job.shared_slope, job.geometry.channels);
}

void run(const UpdateJob& job, cudaStream_t stream) {
  if (job.channels > 0) launch(update_kernel, 1, stream, job);
}

void run(const InvertibilityJob& job, cudaStream_t stream) {
  launch(invertibility_kernel, 1, stream, job);
}

// All kernels are compiled for the same architectures, so any one of them can tell. Other errors
// are left for the launch to report.
bool covers_current_device() {
  cudaFuncAttributes attributes;
  const cudaError_t status =
      cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(invertibility_kernel));
  if (status != cudaSuccess) cudaGetLastError();  // clears it
  return status != cudaErrorNoKernelImageForDevice && status != cudaErrorInvalidDeviceFunction &&
         status != cudaErrorUnsupportedPtxVersion && status != cudaErrorJitCompilerNotFound &&
         status != cudaErrorJitCompilationDisabled;
}

}  // namespace complexnorm::cuda
