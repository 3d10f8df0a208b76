// Connects the CUDA backend to torch's dispatcher, current stream and caching allocator.
#ifndef USE_CUDA
#define USE_CUDA  // without it, torch's headers leave out the CUDA functions
#endif

#include "cuda/cuda.h"

#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/accelerator.h>

#include "binding/device.h"
#include "binding/public_ops.h"
#include "binding/temporaries.h"

namespace complexnorm::binding {
namespace {

// The stream on which torch would queue work for `device`. Under graph capture, the capturing one.
cudaStream_t current_stream(const Device& device) {
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device.index, &stream));
  return static_cast<cudaStream_t>(stream);
}

// The scratch is released while its kernels are still queued. That is safe because torch hands a
// freed block only to later work on the same stream, and keeps a captured one for the graph.
template <class Job>
void run_on_stream(const Job& job, const Device& device) {
  const torch::stable::accelerator::DeviceGuard guard(device.index);
  ScratchGuard scratch(scratch_allocator(device), ScratchGuard::Arena::kNone);
  cuda::run(job, current_stream(device), scratch);
}

template <class Job>
void run_without_scratch(const Job& job, const Device& device) {
  const torch::stable::accelerator::DeviceGuard guard(device.index);
  cuda::run(job, current_stream(device));
}

}  // namespace

void launch(const MomentsJob& job, const Device& device) { run_on_stream(job, device); }
void launch(const ForwardJob& job, const Device& device) { run_on_stream(job, device); }
void launch(const BackwardJob& job, const Device& device) { run_on_stream(job, device); }
void launch(const RowForwardJob& job, const Device& device) { run_on_stream(job, device); }
void launch(const RowBackwardJob& job, const Device& device) { run_on_stream(job, device); }
void launch(const ModReluForwardJob& job, const Device& device) { run_on_stream(job, device); }
void launch(const ModReluBackwardJob& job, const Device& device) { run_on_stream(job, device); }
void launch(const UpdateJob& job, const Device& device) { run_without_scratch(job, device); }
void launch(const InvertibilityJob& job, const Device& device) { run_without_scratch(job, device); }

STABLE_TORCH_LIBRARY_IMPL(complexnorm, CUDA, m) { implement_public_ops(m); }

}  // namespace complexnorm::binding
