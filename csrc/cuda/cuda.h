// The CUDA backend. Each call queues kernels on `stream` and returns without waiting for them, so
// scratch must come from an allocator that reuses memory in stream order. The stream's device must
// be current. Results do not depend on the card's size or on the scratch limit.
#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "core/jobs.h"
#include "core/mod_relu.h"
#include "core/scratch.h"

namespace complexnorm::cuda {

void run(const MomentsJob& job, cudaStream_t stream, ScratchGuard& scratch);
void run(const ForwardJob& job, cudaStream_t stream, ScratchGuard& scratch);
void run(const BackwardJob& job, cudaStream_t stream, ScratchGuard& scratch);
void run(const RowForwardJob& job, cudaStream_t stream, ScratchGuard& scratch);
void run(const RowBackwardJob& job, cudaStream_t stream, ScratchGuard& scratch);
void run(const ModReluForwardJob& job, cudaStream_t stream, ScratchGuard& scratch);
void run(const ModReluBackwardJob& job, cudaStream_t stream, ScratchGuard& scratch);
void run(const UpdateJob& job, cudaStream_t stream);
void run(const InvertibilityJob& job, cudaStream_t stream);

// What the kernels were compiled for, in ascending order: 80 for compute capability 8.0.
std::vector<int> architectures();

// Whether the binary has machine code for the current device, or PTX that its driver can compile.
bool covers_current_device();

}  // namespace complexnorm::cuda
