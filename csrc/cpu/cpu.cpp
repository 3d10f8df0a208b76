#include "cpu/cpu.h"

#include <numeric>

#include "core/finish.h"
#include "cpu/huge_pages.h"
#include "cpu/isa.h"
#include "cpu/schedule.h"
#include "cpu/tiling.h"

namespace complexnorm::cpu {
namespace {

template <class Real>
struct MomentsPhases {
  using Sum = Moments;
  struct Map {};

  const MomentsJob& job;
  Kernels<Real> kernels;

  bool reduces() const { return true; }
  bool applies() const { return false; }
  void prepare(ChannelRange, Map*) const {}
  void reduce(const Block& block, const Map*, Sum* sums) const {
    kernels.passes.moments(block, job.input, sums);
  }
  void finish(ChannelRange range, const PartialSums<Sum>& sums, Map*) const {
    kernels.finish.moments(job, range, sums);
  }
  void apply(const Block&, const Map*) const {}
};

template <class Real>
struct ForwardPhases {
  using Sum = Moments;
  using Map = ForwardMap<Real>;

  const ForwardJob& job;
  Kernels<Real> kernels;

  bool reduces() const { return job.reduces(); }
  bool applies() const { return true; }
  void prepare(ChannelRange, Map*) const {}
  void reduce(const Block& block, const Map*, Sum* sums) const {
    kernels.passes.moments(block, job.input, sums);
  }
  void finish(ChannelRange range, const PartialSums<Sum>& sums, Map* maps) const {
    kernels.finish.forward(job, range, sums, maps);
  }
  void apply(const Block& block, const Map* maps) const {
    kernels.passes.forward(block, maps, job.parameters.activated, job.input, job.output);
  }
};

template <class Real>
struct BackwardPhases {
  using Sum = GradientSums<double>;
  using Map = BackwardMap<Real>;

  const BackwardJob& job;
  Kernels<Real> kernels;

  bool reduces() const { return job.reduces(); }
  bool applies() const { return bool(job.grad_input); }
  void prepare(ChannelRange range, Map* maps) const {
    kernels.finish.prepare_backward(job, range, maps);
  }
  void reduce(const Block& block, const Map* maps, Sum* sums) const {
    kernels.passes.gradient_sums(block, maps, job.read_by_reduce(), job.grad_output, job.saved,
                                 sums);
  }
  void finish(ChannelRange range, const PartialSums<Sum>& sums, Map* maps) const {
    kernels.finish.backward(job, range, sums, maps);
  }
  void apply(const Block& block, const Map* maps) const {
    kernels.passes.backward(block, maps, job.read_by_apply(), job.grad_output, job.saved,
                            job.grad_input);
  }
};

// An output that is too large to stay in cache is not worth reading in before it is overwritten.
// With an elementwise layer before and after ours, two threads gained from 12 MiB on.
constexpr int64_t kLeastStreamedBytesPerThread = 6 << 20;

bool is_worth_streaming(const Geometry& geometry, int64_t threads) {
  const int64_t bytes =
      2 * size_of(geometry.dtype) * geometry.channels * geometry.samples_per_channel();
  return bytes >= kLeastStreamedBytesPerThread * threads;
}

template <template <class> class Phases, class Job>
void run_phases(const Job& job, bool has_fresh_output, const ThreadPool& pool,
                ScratchGuard& scratch) {
  const Geometry& geometry = job.geometry;
  if (geometry.channels == 0) return;
  const Tiling tiling(geometry, has_fresh_output && is_worth_streaming(geometry, pool.threads));
  const InstructionSet& isa = current_isa();
  if (geometry.dtype == DType::kFloat64) {
    const Phases<double> phases{job, isa.double_kernels(geometry, tiling.order())};
    Schedule(phases, tiling, pool).run(scratch);
  } else {
    const Phases<float> phases{job, isa.float_kernels(geometry, tiling.order())};
    Schedule(phases, tiling, pool).run(scratch);
  }
}

}  // namespace

void run(const MomentsJob& job, const ThreadPool& pool, ScratchGuard& scratch) {
  run_phases<MomentsPhases>(job, /*has_fresh_output=*/false, pool, scratch);
}

void run(const ForwardJob& job, const ThreadPool& pool, ScratchGuard& scratch) {
  const bool has_fresh_output = job.output.re != job.input.re;
  if (has_fresh_output) request_huge_pages(job.geometry, job.output);
  run_phases<ForwardPhases>(job, has_fresh_output, pool, scratch);
}

void run(const BackwardJob& job, const ThreadPool& pool, ScratchGuard& scratch) {
  if (job.grad_input) request_huge_pages(job.geometry, job.grad_input);
  run_phases<BackwardPhases>(job, bool(job.grad_input), pool, scratch);
  if (const SharedSlopeGradient& shared = job.shared_slope) {
    shared.total.set(OneChannel{0},
                     std::accumulate(shared.terms, shared.terms + job.geometry.channels, 0.0));
  }
}

void run(const UpdateJob& job) {
  if (job.channels == 0 || !can_update(job.statistics[0])) return;
  bool all_stored = true;
  for (int64_t c = 0; c < job.channels; ++c) {
    all_stored &= update(job.running, job.rule, OneChannel{c}, job.statistics[c]);
  }
  job.rule.count_batch(all_stored);
}

void run(const InvertibilityJob& job) {
  bool all = true;
  for (int64_t c = 0; all && c < job.channels; ++c)
    all = is_invertible(job.parameters, OneChannel{c}, job.dtype);
  *job.all_invertible = all;
}

}  // namespace complexnorm::cpu
