// Adds up the terms of the parameters' gradients. A block takes 32 channels, and a warp one field.
#include "core/gradient_terms.h"
#include "cuda/block.cuh"
#include "cuda/phases.h"

namespace complexnorm::cuda {

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    gradient_terms_kernel(const GradientTerms terms) {
  static_assert(GradientTerms::kFields * kWarpSize <= kThreads);
  __shared__ double sums[kWarpSize][GradientTerms::kFields];
  const int lane = threadIdx.x % kWarpSize, field = threadIdx.x / kWarpSize;
  const int64_t c = int64_t{blockIdx.x} * kWarpSize + lane;
  const bool exists = c < terms.wave.count;
  if (exists && field < GradientTerms::kFields) sums[lane][field] = terms.add_up(field, c);
  __syncthreads();
  if (exists && field == 0) terms.store(c, sums[lane]);
}

void add_up(const GradientTerms& terms, cudaStream_t stream) {
  launch(gradient_terms_kernel, ceil_div(terms.wave.count, kWarpSize), stream, terms);
}

}  // namespace complexnorm::cuda
