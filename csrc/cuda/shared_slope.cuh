// The gradient of a slope that all channels share.
#pragma once

#include "core/jobs.h"
#include "cuda/block.cuh"

namespace complexnorm::cuda {

// One whole block calls it, in a launch after those that finish the channels.
CN_DEVICE void add_up(const SharedSlopeGradient& gradient, int64_t channels) {
  ScalarSum sum{};
  for (int64_t c = threadIdx.x; c < channels; c += kThreads) sum.value += gradient.terms[c];
  __shared__ ScalarSum per_thread[kThreads];
  sum = merge_across_block(sum, 1, per_thread);
  if (threadIdx.x == 0) gradient.total.set(OneChannel{0}, sum.value);
}

}  // namespace complexnorm::cuda
