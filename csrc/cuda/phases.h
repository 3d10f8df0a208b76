// The launches of each direction, each for the cells of a wave.
// Real is double for float64 data and otherwise float. `sums`, `shares` and `maps` are the wave's
// scratch.
#pragma once

#include <cuda_runtime_api.h>

#include "core/gradient_terms.h"
#include "core/jobs.h"
#include "cuda/tiling.h"

namespace complexnorm::cuda {

// What one pass of backward reads beside the gradient. The view is absent if that is nothing.
struct SavedView {
  SavedView(const BackwardJob& job, Saved kind)
      : kind(kind), view(kind == Saved::kNothing ? View{} : job.saved) {}

  Saved kind;
  View view;
};

// moments.cu, gradient_sums.cu
template <class Real>
void reduce(const Wave& wave, const View& input, Moments* sums, cudaStream_t stream);
template <class Real>
void reduce(const Wave& wave, const BackwardJob& job, GradientSums<double>* sums,
            cudaStream_t stream);

// finish.cu. `sums` is null if nothing was reduced, and `shares` also if each set is one cell.
// `terms` is empty unless the parameters' gradients are sums over batches.
void finish(const Wave& wave, const MomentsJob& job, const Moments* sums, cudaStream_t stream);
template <class Real>
void finish(const Wave& wave, const ForwardJob& job, const Moments* sums, ForwardMap<Real>* maps,
            cudaStream_t stream);
template <class Real>
void finish(const Wave& wave, const BackwardJob& job, const GradientSums<double>* sums,
            AffineGradients* shares, const GradientTerms& terms, BackwardMap<Real>* maps,
            cudaStream_t stream);

// apply.cu. The last wave of a backward also adds up the gradient of a shared slope.
template <class Real>
void apply(const Wave& wave, const ForwardJob& job, const ForwardMap<Real>* maps,
           cudaStream_t stream);
template <class Real>
void apply(const Wave& wave, const BackwardJob& job, const BackwardMap<Real>* maps,
           cudaStream_t stream);

// fused_forward.cu, fused_backward.cu: all three phases, if the tiling is_fused(). A backward must
// have a grad_input.
template <class Real>
void run_fused(const Wave& wave, const ForwardJob& job, cudaStream_t stream);
template <class Real>
void run_fused(const Wave& wave, const BackwardJob& job, cudaStream_t stream);

// rows.cu: runs a group norm as rows if each group is contiguous and fits in one block, and returns
// whether it did.
bool try_as_rows(const ForwardJob& job, cudaStream_t stream, ScratchGuard& scratch);
bool try_as_rows(const BackwardJob& job, cudaStream_t stream, ScratchGuard& scratch);

// all_channels.cu: for a backward that no apply launch ends. It does nothing without such a slope.
void add_up_shared_slope(const BackwardJob& job, cudaStream_t stream);

}  // namespace complexnorm::cuda
