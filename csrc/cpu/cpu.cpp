#include "cpu/cpu.h"

#include <numeric>
#include <type_traits>

#include "core/finish.h"
#include "core/gradient_terms.h"
#include "core/groups_as_rows.h"
#include "cpu/huge_pages.h"
#include "cpu/isa.h"
#include "cpu/rows.h"
#include "cpu/schedule.h"
#include "cpu/tiling.h"

namespace complexnorm::cpu {
namespace {

template <class Real>
struct MomentsPhases {
  using Sum = Moments;
  using Share = Moments;
  struct Map {};

  const MomentsJob& job;
  Kernels<Real> kernels;

  bool reduces() const { return true; }
  bool applies() const { return false; }
  void prepare(CellRun, Map*) const {}
  void reduce(const Block& block, const Map*, Sum* sums) const {
    kernels.passes.moments(block, job.input, sums);
  }
  void finish(CellRun cells, Steps, const PartialSums<Sum>& sums, Share*, Map*) const {
    kernels.finish.moments(cells.count, sums, job.moments + cells.first);
  }
  void apply(const Block&, const Map*) const {}
};

template <class Real>
struct ForwardPhases {
  using Sum = Moments;
  using Share = Moments;
  using Map = ForwardMap<Real>;

  const ForwardJob& job;
  Kernels<Real> kernels;

  bool reduces() const { return job.reduces(); }
  bool applies() const { return true; }
  void prepare(CellRun, Map*) const {}
  void reduce(const Block& block, const Map*, Sum* sums) const {
    kernels.passes.moments(block, job.input, sums);
  }
  void finish(CellRun cells, Steps steps, const PartialSums<Sum>& sums, Share* shares,
              Map* maps) const {
    if (steps == Steps::kShare) return kernels.finish.moments(cells.count, sums, shares);
    kernels.finish.forward(job, cells, steps == Steps::kMap ? PartialSums<Sum>{shares, 1, 0} : sums,
                           maps);
  }
  void apply(const Block& block, const Map* maps) const {
    kernels.passes.forward(block, maps, job.parameters.activated, job.input, job.output);
  }
};

template <class Real>
struct BackwardPhases {
  using Sum = GradientSums<double>;
  using Share = AffineGradients;
  using Map = BackwardMap<Real>;

  const BackwardJob& job;
  Kernels<Real> kernels;

  bool reduces() const { return job.reduces(); }
  bool applies() const { return bool(job.grad_input); }
  void prepare(CellRun cells, Map* maps) const {
    kernels.finish.prepare_backward(job, cells, maps);
  }
  void reduce(const Block& block, const Map* maps, Sum* sums) const {
    kernels.passes.gradient_sums(block, maps, job.read_by_reduce(), job.grad_output, job.saved,
                                 sums);
  }
  void finish(CellRun cells, Steps steps, const PartialSums<Sum>& sums, Share* shares,
              Map* maps) const {
    kernels.finish.backward(job, cells, steps, sums, shares, maps);
  }
  void apply(const Block& block, const Map* maps) const {
    kernels.passes.backward(block, maps, job.read_by_apply(), job.grad_output, job.saved,
                            job.grad_input);
  }
};

template <class Phases>
void run_waves(const Phases& phases, const Tiling& tiling, const ThreadPool& pool,
               ScratchGuard& scratch) {
  Schedule schedule(phases, tiling, scratch);
  for_each_wave(tiling.geometry(), schedule.largest(),
                [&](const CellRange& wave) { schedule.run(wave, pool); });
}

// With several batches, each cell leaves a term of the parameters' gradients.
template <class Real>
void run_waves_into_terms(const BackwardPhases<Real>& phases, const Tiling& tiling,
                          const ThreadPool& pool, ScratchGuard& scratch) {
  const BackwardJob& job = phases.job;
  BackwardJob into_terms = job;
  const BackwardPhases<Real> redirected{into_terms, phases.kernels};
  Schedule schedule(redirected, tiling, scratch, GradientTerms::bytes_per_term());
  double* const memory = scratch.take<double>(GradientTerms::doubles_for(schedule.largest()));
  for_each_wave(job.geometry, schedule.largest(), [&](const CellRange& wave) {
    const GradientTerms terms(job.gradients, wave, schedule.largest(), job.geometry.batches,
                              memory);
    into_terms.gradients = terms.as_gradients();
    schedule.run(wave, pool);
    for (int64_t c = 0; c < wave.count; ++c) terms.store(c, terms.add_up(c));
  });
}

template <template <class> class Phases, class Job>
void run_phases(const Job& job, bool reduces, bool streams, const ThreadPool& pool,
                ScratchGuard& scratch) {
  const Geometry& geometry = job.geometry;
  if (geometry.channels == 0) return;
  const Tiling tiling(geometry, reduces, streams);
  const InstructionSet& isa = current_isa();
  const auto run = [&](const auto& phases) {
    if constexpr (std::is_same_v<Job, BackwardJob>) {
      if (job.sums_over_batches()) return run_waves_into_terms(phases, tiling, pool, scratch);
    }
    run_waves(phases, tiling, pool, scratch);
  };
  geometry.dtype == DType::kFloat64
      ? run(Phases<double>{job, isa.double_kernels(geometry, tiling.order())})
      : run(Phases<float>{job, isa.float_kernels(geometry, tiling.order())});
}

template <class Job>
std::optional<RowShape> shape_as_rows(const Job& job) {
  return may_run_as_rows(job) ? RowShape::of_group_norm(job.geometry) : std::nullopt;
}

}  // namespace

void run(const MomentsJob& job, const ThreadPool& pool, ScratchGuard& scratch) {
  run_phases<MomentsPhases>(job, /*reduces=*/true, /*streams=*/false, pool, scratch);
}

void run(const ForwardJob& job, const ThreadPool& pool, ScratchGuard& scratch) {
  const bool has_fresh_output = job.output.re != job.input.re;
  if (has_fresh_output) request_huge_pages(job.geometry, job.output);
  if (const auto shape = shape_as_rows(job)) return run_as_rows(job, *shape, pool, scratch);
  const bool streams = has_fresh_output && is_worth_streaming(job.geometry, job.reduces(), pool);
  run_phases<ForwardPhases>(job, job.reduces(), streams, pool, scratch);
}

void run(const BackwardJob& job, const ThreadPool& pool, ScratchGuard& scratch) {
  if (job.grad_input) request_huge_pages(job.geometry, job.grad_input);
  if (const auto shape = shape_as_rows(job)) {
    run_as_rows(job, *shape, pool, scratch);
  } else {
    const bool streams = job.grad_input && is_worth_streaming(job.geometry, job.reduces(), pool);
    run_phases<BackwardPhases>(job, job.reduces(), streams, pool, scratch);
  }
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
  for (int64_t c = 0; all && c < job.channels; ++c) all = is_invertible(job, OneChannel{c});
  *job.all_invertible = all;
}

}  // namespace complexnorm::cpu
