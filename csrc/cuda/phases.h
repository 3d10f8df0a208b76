// The three phases of each direction. Each is one launch, for the channels of a wave.
// Real is double for float64 data and otherwise float. `sums` and `maps` are the wave's scratch.
#pragma once

#include <cuda_runtime_api.h>

#include "core/jobs.h"
#include "cuda/tiling.h"

namespace complexnorm::cuda {

// moments.cu, gradient_sums.cu
template <class Real>
void reduce(const Wave& wave, const View& input, Moments* sums, cudaStream_t stream);
template <class Real>
void reduce(const Wave& wave, const BackwardJob& job, GradientSums<double>* sums,
            cudaStream_t stream);

// finish.cu. `sums` is null if nothing was reduced.
void finish(const Wave& wave, const MomentsJob& job, const Moments* sums, cudaStream_t stream);
template <class Real>
void finish(const Wave& wave, const ForwardJob& job, const Moments* sums, ForwardMap<Real>* maps,
            cudaStream_t stream);
template <class Real>
void finish(const Wave& wave, const BackwardJob& job, const GradientSums<double>* sums,
            BackwardMap<Real>* maps, cudaStream_t stream);

// apply.cu
template <class Real>
void apply(const Wave& wave, const ForwardJob& job, const ForwardMap<Real>* maps,
           cudaStream_t stream);
template <class Real>
void apply(const Wave& wave, const BackwardJob& job, const BackwardMap<Real>* maps,
           cudaStream_t stream);

}  // namespace complexnorm::cuda
