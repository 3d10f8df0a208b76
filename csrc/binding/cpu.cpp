// Connects the CPU backend to torch's dispatcher, thread pool and allocator.
#include "cpu/cpu.h"

#include <torch/csrc/stable/ops.h>

#include "binding/device.h"
#include "binding/public_ops.h"
#include "binding/temporaries.h"

namespace complexnorm::binding {
namespace {

void parallel_for(int64_t count, cpu::ThreadPool::Task task, void* context) {
  torch::stable::parallel_for(0, count, /*grain_size=*/1,
                              [=](int64_t begin, int64_t end) { task(begin, end, context); });
}

template <class Job>
void run_on_pool(const Job& job, const Device& device) {
  ScratchGuard scratch(scratch_allocator(device), ScratchGuard::Arena::kThisThread);
  cpu::run(job, {torch::stable::get_num_threads(), parallel_for}, scratch);
}

}  // namespace

void launch(const MomentsJob& job, const Device& device) { run_on_pool(job, device); }
void launch(const ForwardJob& job, const Device& device) { run_on_pool(job, device); }
void launch(const BackwardJob& job, const Device& device) { run_on_pool(job, device); }
void launch(const RowForwardJob& job, const Device& device) { run_on_pool(job, device); }
void launch(const RowBackwardJob& job, const Device& device) { run_on_pool(job, device); }
void launch(const ModReluForwardJob& job, const Device& device) { run_on_pool(job, device); }
void launch(const ModReluBackwardJob& job, const Device& device) { run_on_pool(job, device); }
void launch(const UpdateJob& job, const Device&) { cpu::run(job); }
void launch(const InvertibilityJob& job, const Device&) { cpu::run(job); }

STABLE_TORCH_LIBRARY_IMPL(complexnorm, CPU, m) { implement_public_ops(m); }

}  // namespace complexnorm::binding
