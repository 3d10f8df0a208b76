#include "cpu/cpu.h"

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
  Passes<Real> passes;

  bool reduces() const { return true; }
  bool applies() const { return false; }
  Map prepare(int64_t) const { return {}; }
  void reduce(const Block& block, const Map*, Sum* sums) const {
    passes.moments(block, job.input, sums);
  }
  Map finish(int64_t channel, const Sum& sum) const {
    job.moments[channel] = sum;
    return {};
  }
  void apply(const Block&, const Map*) const {}
};

template <class Real>
struct ForwardPhases {
  using Sum = Moments;
  using Map = ForwardMap<Real>;

  const ForwardJob& job;
  Passes<Real> passes;

  bool reduces() const { return job.reduces(); }
  bool applies() const { return true; }
  Map prepare(int64_t) const { return {}; }
  void reduce(const Block& block, const Map*, Sum* sums) const {
    passes.moments(block, job.input, sums);
  }
  Map finish(int64_t channel, const Sum& sum) const {
    return finish_forward<Real>(job, channel, sum);
  }
  void apply(const Block& block, const Map* maps) const {
    passes.forward(block, maps, job.parameters.activated, job.input, job.output);
  }
};

template <class Real>
struct BackwardPhases {
  using Sum = GradientSums<double>;
  using Map = BackwardMap<Real>;

  const BackwardJob& job;
  Passes<Real> passes;

  bool reduces() const { return job.reduces(); }
  bool applies() const { return bool(job.grad_input); }
  Map prepare(int64_t channel) const { return {recovery<Real>(job, channel), {}, {}}; }
  void reduce(const Block& block, const Map* maps, Sum* sums) const {
    passes.gradient_sums(block, maps, job.read_by_reduce(), job.grad_output, job.saved, sums);
  }
  Map finish(int64_t channel, const Sum& sum) const {
    return finish_backward<Real>(job, channel, sum);
  }
  void apply(const Block& block, const Map* maps) const {
    passes.backward(block, maps, job.read_by_apply(), job.grad_output, job.saved, job.grad_input);
  }
};

template <template <class> class Phases, class Job>
void run_phases(const Job& job, const ThreadPool& pool, ScratchGuard& scratch) {
  const Geometry& geometry = job.geometry;
  if (geometry.channels == 0) return;
  const Tiling tiling(geometry);
  const InstructionSet& isa = current_isa();
  if (geometry.dtype == DType::kFloat64) {
    const Phases<double> phases{job, isa.double_passes(geometry, tiling.order())};
    Schedule(phases, tiling, pool).run(scratch);
  } else {
    const Phases<float> phases{job, isa.float_passes(geometry, tiling.order())};
    Schedule(phases, tiling, pool).run(scratch);
  }
}

}  // namespace

void run(const MomentsJob& job, const ThreadPool& pool, ScratchGuard& scratch) {
  run_phases<MomentsPhases>(job, pool, scratch);
}

void run(const ForwardJob& job, const ThreadPool& pool, ScratchGuard& scratch) {
  if (job.output.re != job.input.re) request_huge_pages(job.geometry, job.output);
  run_phases<ForwardPhases>(job, pool, scratch);
}

void run(const BackwardJob& job, const ThreadPool& pool, ScratchGuard& scratch) {
  if (job.grad_input) request_huge_pages(job.geometry, job.grad_input);
  run_phases<BackwardPhases>(job, pool, scratch);
}

void run(const UpdateJob& job) {
  if (job.channels == 0 || !can_update(job.statistics[0])) return;
  bool all_stored = true;
  for (int64_t c = 0; c < job.channels; ++c) {
    all_stored &= update(job.running, job.rule, c, job.statistics[c]);
  }
  job.rule.count_batch(all_stored);
}

void run(const InvertibilityJob& job) {
  bool all = true;
  for (int64_t c = 0; all && c < job.channels; ++c)
    all = is_invertible(job.parameters, c, job.dtype);
  *job.all_invertible = all;
}

}  // namespace complexnorm::cpu
