// Takes the place of csrc/binding/cpu.cpp and the CPU backend: CPU tensors go to the emulated CUDA
// kernels. Before each job it declares exactly the bytes that the job may touch.
#include <mutex>
#include <sstream>
#include <stdexcept>

#include "binding/device.h"
#include "binding/public_ops.h"
#include "binding/temporaries.h"
#include "cpu/isa.h"
#include "cuda/cuda.h"
#include "launch.h"
#include "memory.h"

namespace complexnorm::binding {
namespace {

using emulator::memory::declare;
using emulator::memory::Use;

// Any value but the default stream's. The log shows whether each launch was given it.
const cudaStream_t kStream = reinterpret_cast<cudaStream_t>(0x57);

std::mutex one_job_at_a_time;

// Calls visit(address, bytes) on each contiguous run of a view.
template <class Visit>
void for_each_run(const Geometry& geometry, const View& view, Visit visit) {
  if (!view) return;
  const int64_t size = size_of(geometry.dtype), plane = geometry.inner * geometry.step();
  const int64_t runs = view.channel_stride == plane ? 1 : geometry.channels;
  const int64_t bytes = geometry.channels / runs * plane * size;
  const int64_t rows = view.outer_stride == 0 ? 1 : geometry.outer;
  for (int64_t row = 0; row < geometry.batches * rows; ++row) {
    for (int64_t run = 0; run < runs; ++run) {
      const int64_t offset = (row / rows * view.batch_stride + row % rows * view.outer_stride +
                              run * view.channel_stride) *
                             size;
      visit(static_cast<const char*>(view.re) + offset, bytes);
      if (!geometry.interleaved) visit(static_cast<const char*>(view.im) + offset, bytes);
    }
  }
}

// The memory of one job.
class Footprint {
 public:
  explicit Footprint(int64_t channels) : lock_(one_job_at_a_time), channels_(channels) {
    emulator::memory::forget_all();
  }

  void add(const Geometry& geometry, const View& view, Use use) {
    for_each_run(geometry, view,
                 [&](const void* address, size_t bytes) { add(address, bytes, use); });
  }

  void add(const ChannelArray& array, Use use) {
    const int64_t size = size_of(array.dtype);
    const Mat2<void*>& entries = array.entries;
    for (const void* entry : {entries.xx, entries.xy, entries.yx, entries.yy}) {
      for (int64_t c = 0; entry && c < channels_; ++c) {
        add(static_cast<const char*>(entry) + c * array.channel_stride * size, size, use);
      }
    }
  }

  void add(const Parameters& parameters) {
    add(parameters.weights, Use::kInput);
    add(parameters.biases, Use::kInput);
    add(parameters.slopes, Use::kInput);
  }

  void add(const RunningStatistics& running, const UpdateRule& rule, Use use) {
    add(running.mean, use);
    add(running.covariance, use);
    add(rule.momentum_tensor, Use::kInput);
    for (const int64_t* counter : {rule.counters.re, rule.counters.im}) {
      if (counter) add(counter, sizeof(int64_t), use);
    }
  }

  template <class Record>
  void add_records(const Record* records, Use use, int64_t count) {
    if (records) add(records, count * sizeof(Record), use);
  }

  void add(const ParameterGradients& gradients) {
    add(gradients.weight, Use::kOutput);
    add(gradients.bias, Use::kOutput);
    add(gradients.slope, Use::kOutput);
  }

  void add(const void* address, size_t bytes, Use use) {
    declare(address, bytes, use);
    if (use == Use::kOutput) outputs_.push_back({address, bytes});
  }

  void require_outputs_written() const {
    for (const auto& [address, bytes] : outputs_) {
      if (!emulator::memory::is_written(address, bytes)) {
        throw std::runtime_error("the emulated kernels left part of an output unwritten");
      }
    }
  }

 private:
  const std::lock_guard<std::mutex> lock_;
  const int64_t channels_;
  std::vector<std::pair<const void*, size_t>> outputs_;
};

template <class Job>
void emulate(const Job& job, const Device& device, const Footprint& footprint) {
  const auto allocate = [from_torch = scratch_allocator(device)](int64_t bytes) {
    const std::shared_ptr<void> memory = from_torch(bytes);
    declare(memory.get(), bytes, Use::kOutput);
    return memory;
  };
  ScratchGuard scratch(allocate, ScratchGuard::Arena::kNone);
  cuda::run(job, kStream, scratch);
  footprint.require_outputs_written();
}

}  // namespace

void launch(const MomentsJob& job, const Device& device) {
  Footprint footprint(job.geometry.channels);
  footprint.add(job.geometry, job.input, Use::kInput);
  footprint.add_records(job.moments, Use::kOutput, job.geometry.channels);
  emulate(job, device, footprint);
}

void launch(const ForwardJob& job, const Device& device) {
  Footprint footprint(job.geometry.channels);
  footprint.add(job.geometry, job.input, Use::kInput);
  footprint.add(job.geometry, job.output, Use::kOutput);
  footprint.add(job.parameters);
  footprint.add(job.running, job.update_rule,
                job.mode.batch_statistics ? Use::kUpdate : Use::kInput);
  footprint.add_records(job.gathered, Use::kInput, job.ranks * job.geometry.channels);
  footprint.add_records(job.statistics, Use::kOutput, job.geometry.sets());
  emulate(job, device, footprint);
}

void launch(const BackwardJob& job, const Device& device) {
  Footprint footprint(job.geometry.channels);
  footprint.add(job.geometry, job.grad_output, Use::kInput);
  footprint.add(job.geometry, job.saved, Use::kInput);
  footprint.add_records(job.statistics, Use::kInput, job.geometry.sets());
  footprint.add(job.parameters);
  footprint.add_records(job.all_sums, Use::kInput, job.geometry.channels);
  footprint.add(job.geometry, job.grad_input, Use::kOutput);
  footprint.add(job.gradients);
  if (const ChannelArray& total = job.shared_slope.total)
    footprint.add(total.entries.xx, size_of(total.dtype), Use::kOutput);
  footprint.add_records(job.own_sums, Use::kOutput, job.geometry.channels);
  emulate(job, device, footprint);
}

void launch(const RowForwardJob& job, const Device& device) {
  Footprint footprint(job.geometry.channels);
  footprint.add(job.geometry, job.input, Use::kInput);
  footprint.add(job.geometry, job.output, Use::kOutput);
  footprint.add(job.parameters);
  footprint.add_records(job.statistics, Use::kOutput, job.geometry.outer);
  emulate(job, device, footprint);
}

void launch(const RowBackwardJob& job, const Device& device) {
  Footprint footprint(job.geometry.channels);
  footprint.add(job.geometry, job.grad_output, Use::kInput);
  footprint.add(job.geometry, job.input, Use::kInput);
  footprint.add_records(job.statistics, Use::kInput, job.geometry.outer);
  footprint.add(job.parameters);
  footprint.add(job.geometry, job.grad_input, Use::kOutput);
  footprint.add(job.gradients);
  emulate(job, device, footprint);
}

void launch(const ModReluForwardJob& job, const Device& device) {
  Footprint footprint(job.geometry.channels);
  footprint.add(job.geometry, job.input, Use::kInput);
  footprint.add(job.geometry, job.output, Use::kOutput);
  footprint.add(job.bias, Use::kInput);
  emulate(job, device, footprint);
}

void launch(const ModReluBackwardJob& job, const Device& device) {
  Footprint footprint(job.geometry.channels);
  footprint.add(job.geometry, job.grad_output, Use::kInput);
  footprint.add(job.geometry, job.input, Use::kInput);
  footprint.add(job.geometry, job.grad_input, Use::kOutput);
  footprint.add(job.bias, Use::kInput);
  footprint.add(job.grad_bias, Use::kOutput);
  emulate(job, device, footprint);
}

void launch(const UpdateJob& job, const Device&) {
  Footprint footprint(job.channels);
  footprint.add_records(job.statistics, Use::kInput, job.channels);
  footprint.add(job.running, job.rule, Use::kUpdate);
  cuda::run(job, kStream);
}

void launch(const InvertibilityJob& job, const Device&) {
  Footprint footprint(job.channels);
  footprint.add(job.parameters);
  footprint.add_records(job.moments, Use::kInput, job.channels);
  footprint.add(job.running, UpdateRule{}, Use::kInput);
  footprint.add(job.all_invertible, sizeof(bool), Use::kOutput);
  cuda::run(job, kStream);
  footprint.require_outputs_written();
}

STABLE_TORCH_LIBRARY_IMPL(complexnorm, CPU, m) { implement_public_ops(m); }

// For Python: the launches since the last call, a line each, with tabs between the fields.
extern "C" [[gnu::visibility("default")]] const char* take_launches() {
  static std::string text;
  std::ostringstream lines;
  for (const auto& [kernel, blocks, stream, moved] : emulator::take_launches()) {
    lines << kernel << '\t' << blocks << '\t' << (stream == kStream) << '\t' << moved.vector_read
          << '\t' << moved.scalar_read << '\t' << moved.vector_written << '\t'
          << moved.scalar_written << '\t' << moved.sectors_read << '\t' << moved.threads_reading
          << '\t' << moved.most_scalar_read << '\n';
  }
  return (text = lines.str()).c_str();
}

}  // namespace complexnorm::binding

// What csrc/binding/cpu_module.cpp asks of the CPU backend.
namespace complexnorm::cpu {

const InstructionSet kBaseline{"baseline", nullptr, nullptr, nullptr, nullptr, nullptr};
const InstructionSet& current_isa() { return kBaseline; }
const InstructionSet& isa_at_most(const std::string&) { return kBaseline; }
void set_isa(const InstructionSet&) {}

}  // namespace complexnorm::cpu
