// Connects the CPU backend to torch's dispatcher, thread pool and allocator.
#include "cpu/cpu.h"

#include <torch/csrc/stable/ops.h>

#include "binding/device.h"

namespace complexnorm::binding {
namespace {

void parallel_for(int64_t count, cpu::ThreadPool::Task task, void* context) {
  torch::stable::parallel_for(0, count, /*grain_size=*/1,
                              [=](int64_t begin, int64_t end) { task(begin, end, context); });
}

template <class Job>
void run_on_pool(const Job& job, const Device& device) {
  ScratchGuard scratch(torch_allocator(device), ScratchGuard::Arena::kThisThread);
  cpu::run(job, {torch::stable::get_num_threads(), parallel_for}, scratch);
}

}  // namespace

void launch(const MomentsJob& job, const Device& device) { run_on_pool(job, device); }
void launch(const ForwardJob& job, const Device& device) { run_on_pool(job, device); }
void launch(const BackwardJob& job, const Device& device) { run_on_pool(job, device); }
void launch(const InvertibilityJob& job, const Device&) { cpu::run(job); }

STABLE_TORCH_LIBRARY_IMPL(complexnorm, CPU, m) { register_kernels(m); }

}  // namespace complexnorm::binding
