#include "binding/calls.h"

#include <cmath>
#include <memory>

#include "binding/device.h"
#include "binding/temporaries.h"
#include "binding/traversal.h"

namespace complexnorm::binding {
namespace {

constexpr Access kRead = Access::kRead, kWrite = Access::kWrite;

std::optional<ComplexTensor> if_present(const char* name, const Tensors& tensors, Access access,
                                        const ComplexTensor& like) {
  if (tensors.empty()) return std::nullopt;
  return ComplexTensor(name, tensors, like.layout, access, &like);
}

const ComplexTensor* address(const std::optional<ComplexTensor>& x) { return x ? &*x : nullptr; }

int checked_correction(const char* name, int64_t correction) {
  if (correction != 0 && correction != 1) reject(name, "be 0 or 1", std::to_string(correction));
  return int(correction);
}

Mode checked_mode(const Settings& settings) {
  if (settings.statistic < Statistic::kWhiten || settings.statistic > Statistic::kRms) {
    reject("statistic", "be from 0 to 3", std::to_string(int(settings.statistic)));
  }
  return {settings.batch_statistics, settings.statistic,
          checked_correction("correction", settings.correction)};
}

// `spans_calls` says that the call has running statistics or is synchronised.
void check_pooling(const Settings& settings, const ComplexTensor& x, bool spans_calls) {
  const Pooling pooling = settings.layout.pooling;
  if (pooling < Pooling::kBatch || pooling > Pooling::kRows) {
    reject("pooling", "be from 0 to 2", std::to_string(int(pooling)));
  }
  const int64_t members = settings.set_channels;
  if (members < 1 || x.channels.size % members || (members > 1 && pooling != Pooling::kGroup)) {
    reject("set_channels", "be 1, or divide the channels of a group norm", std::to_string(members));
  }
  if (pooling == Pooling::kBatch) return;
  if (spans_calls || !settings.batch_statistics) {
    reject("pooling", "be 0 for running or synchronised statistics", std::to_string(int(pooling)));
  }
  if (!x.re) reject(x.name, "not be empty in a group or layer norm", describe(x.tensors[0].sizes));
}

int64_t sets_in(const ComplexTensor& x, const Settings& settings) {
  if (settings.layout.pooling != Pooling::kRows) {
    return x.batch.size * x.channels.size / settings.set_channels;
  }
  int64_t rows = 1;
  for (const Axis& axis : x.samples) rows *= axis.size;
  return rows;
}

template <class Record>
Record* statistics_in(const Tensors& table, const ComplexTensor& x, const Settings& settings,
                      Access access) {
  return PerChannel(sets_in(x, settings), x.device).records<Record>("statistics", table, access);
}

// Some other libraries add no eps to running statistics that already contain it.
double checked_eps(const Settings& settings) {
  const double eps = settings.eps;
  if (!std::isfinite(eps) || eps < 0 || (eps == 0 && settings.batch_statistics)) {
    reject("eps", "be positive", std::to_string(eps));
  }
  return eps;
}

// The writable element of a tensor that holds just one.
template <class T>
T* single(const char* name, const Tensor& tensor, ElementType::Kind kind, const Device& device) {
  if (tensor.type.kind != kind || tensor.numel() != 1) {
    reject(name, "be one " + describe(ElementType{kind, {}}),
           describe(tensor.type) + " " + describe(tensor.sizes));
  }
  return static_cast<T*>(tensor.memory(name, device, kWrite));
}

Parameters checked_parameters(const PerChannel& state, const Learned& learned,
                              const Settings& settings) {
  const bool learns_slope = !learned.slope.empty();
  if (learns_slope && settings.negative_slope) {
    reject("slope", "be absent beside negative_slope", "both");
  }
  return {state.weights("weight", learned.weight, settings.packings.weight, kRead),
          state.vectors("bias", learned.bias, settings.packings.bias, kRead),
          learns_slope || settings.negative_slope, state.scalars("slope", learned.slope, kRead),
          settings.negative_slope.value_or(1)};
}

RunningStatistics checked_running(const PerChannel& state, const Tensors& mean, const Tensors& cov,
                                  const Packings& packings, Access access) {
  if (mean.empty() || cov.empty()) {
    reject("running_mean and running_cov", "both be given",
           mean.empty() ? "no running_mean" : "no running_cov");
  }
  return {state.vectors("running_mean", mean, packings.running_mean, access),
          state.matrices("running_cov", cov, packings.running_cov, access)};
}

UpdateRule checked_rule(const Update& update, const Device& device) {
  UpdateRule rule;
  rule.is_cumulative = !update.momentum && update.momentum_tensor.empty();
  rule.momentum = update.momentum.value_or(0);
  rule.momentum_tensor = PerChannel(1, device).scalars("momentum", update.momentum_tensor, kRead);
  rule.correction = checked_correction("running_correction", update.correction);
  rule.eps = update.eps;
  if (!std::isfinite(rule.eps) || rule.eps < 0)
    reject("eps", "not be negative", std::to_string(rule.eps));
  const size_t counters = update.counters.size();
  if (counters > 2 || (counters == 0 && rule.is_cumulative)) {
    reject("num_batches_tracked", "be one tensor or two", std::to_string(counters));
  }
  const auto counter = [&](size_t i) {
    return single<int64_t>("num_batches_tracked", update.counters[i], ElementType::kInt64, device);
  };
  if (counters) rule.counters = {counter(0), counter(counters - 1)};
  return rule;
}

// A gradient of one element, in any shape, gets the sum over the channels. Returns the owner of the
// memory for their terms, which must outlive the job.
std::shared_ptr<void> ask_for_slope_gradient(BackwardJob& job, const Tensors& wanted,
                                             int64_t channels, const Device& device) {
  if (wanted.size() != 1 || wanted[0].numel() != 1) {
    job.gradients.slope = PerChannel(channels, device).scalars("grad_slope", wanted, kWrite);
    return nullptr;
  }
  constexpr int64_t kOne = 1;
  Tensor flat = wanted[0];
  flat.sizes = flat.strides = {&kOne, 1};
  const ChannelArray total = PerChannel(1, device).scalars("grad_slope", flat, kWrite);
  if (channels == 1) {
    job.gradients.slope = total;
    return nullptr;
  }
  const std::shared_ptr<void> terms = scratch_allocator(device)(channels * sizeof(double));
  job.gradients.slope = {{terms.get(), nullptr, nullptr, nullptr}, 1, DType::kFloat64};
  job.shared_slope = {static_cast<double*>(terms.get()), total};
  return terms;
}

void check_suits_rows(const Parameters& parameters, const Mode& mode) {
  if (parameters.activated) reject("negative_slope", "be absent in a layer norm", "a slope");
  if (mode.correction) reject("correction", "be 0 in a layer norm", "1");
}

// These two make a row job from the fields of `job` that have been checked so far.
void forward_rows(const ForwardJob& job, const ForwardCall& call, const ComplexTensor& x,
                  const ComplexTensor& y) {
  check_suits_rows(job.parameters, job.mode);
  auto* const statistics = statistics_in<RowStatistics>(call.statistics, x, call.settings, kWrite);
  const Traversal traversal({&y, &x});
  launch(RowForwardJob{traversal.geometry(), traversal.view(1), traversal.view(0), job.parameters,
                       job.mode.statistic, job.eps, statistics},
         x.device);
  traversal.write_back();
}

void backward_rows(const BackwardJob& job, const BackwardCall& call, const ComplexTensor& g,
                   const ComplexTensor* x, const ComplexTensor* dx) {
  check_suits_rows(job.parameters, job.mode);
  if (!x || call.saved_is_output) reject("input", "be given in a layer norm", "none");
  if (job.gradients.slope) reject("grad_slope", "be absent in a layer norm", "a tensor");
  auto* const statistics = statistics_in<RowStatistics>(call.statistics, g, call.settings, kRead);
  const Traversal traversal({dx, x, &g});
  launch(RowBackwardJob{traversal.geometry(), traversal.view(2), traversal.view(1), statistics,
                        job.parameters, job.mode.statistic, traversal.view(0), job.gradients},
         g.device);
  traversal.write_back();
}

}  // namespace

std::array<int64_t, 2> statistics_shape(const Tensors& input, const Settings& settings) {
  const ComplexTensor x("input", input, settings.layout, kRead);
  check_pooling(settings, x, /*spans_calls=*/false);
  const bool has_rows = settings.layout.pooling == Pooling::kRows;
  const int64_t bytes = has_rows ? sizeof(RowStatistics) : sizeof(Statistics);
  return {sets_in(x, settings), bytes / int64_t{sizeof(double)}};
}

void forward(const ForwardCall& call) {
  const Settings& settings = call.settings;
  const ComplexTensor x("input", call.input, settings.layout, kRead);
  const ComplexTensor y("output", call.output, settings.layout, kWrite, &x);
  const int64_t channels = x.channels.size;
  const PerChannel state(channels, x.device);
  check_pooling(settings, x, call.update || !call.gathered.empty());

  ForwardJob job;
  job.parameters = checked_parameters(state, call.parameters, settings);
  job.mode = checked_mode(settings);
  job.eps = checked_eps(settings);
  if (settings.layout.pooling == Pooling::kRows) return forward_rows(job, call, x, y);
  const bool updates = settings.batch_statistics && call.update;
  if (updates || !settings.batch_statistics) {
    job.running = checked_running(state, call.running_mean, call.running_cov, settings.packings,
                                  updates ? kWrite : kRead);
  }
  if (updates) job.update_rule = checked_rule(*call.update, x.device);
  if (!call.gathered.empty() && call.gathered[0].sizes.size() && channels) {
    job.ranks = call.gathered[0].sizes[0] / channels;
  }
  job.gathered = state.records<Moments>("gathered", call.gathered, kRead, job.ranks);
  job.statistics = statistics_in<Statistics>(call.statistics, x, settings, kWrite);

  // The cumulative mean's counter depends on every channel, so that update is a job of its own.
  const UpdateJob update{channels, job.statistics, job.running, job.update_rule};
  if (update.rule.is_cumulative) {
    if (call.statistics.empty()) reject("statistics", "be given for a cumulative mean", "None");
    job.running = {};
  }

  const Traversal traversal({&y, &x});
  job.geometry = traversal.geometry();
  job.geometry.set_channels = settings.set_channels;
  job.output = traversal.view(0);
  job.input = traversal.view(1);
  launch(job, x.device);
  traversal.write_back();
  if (update.rule.is_cumulative) launch(update, x.device);
}

void backward(const BackwardCall& call) {
  const Settings& settings = call.settings;
  const ComplexTensor g("grad_output", call.grad_output, settings.layout, kRead);
  const auto x = if_present("input", call.saved, kRead, g);
  const auto dx = if_present("grad_input", call.grad_input, kWrite, g);
  const PerChannel state(g.channels.size, g.device);
  if (call.statistics.empty()) reject("statistics", "be given", "None");
  check_pooling(settings, g, !call.own_sums.empty() || !call.all_sums.empty());

  BackwardJob job;
  job.saved_is_output = call.saved_is_output;
  job.parameters = checked_parameters(state, call.parameters, settings);
  job.mode = checked_mode(settings);
  job.all_sums = state.records<AffineGradients>("all_sums", call.all_sums, kRead);
  const Learned& wanted = call.gradients;
  job.gradients.weight =
      state.weights("grad_weight", wanted.weight, settings.packings.weight, kWrite);
  job.gradients.bias = state.vectors("grad_bias", wanted.bias, settings.packings.bias, kWrite);
  const auto slope_terms = ask_for_slope_gradient(job, wanted.slope, g.channels.size, g.device);
  job.own_sums = state.records<AffineGradients>("own_sums", call.own_sums, kWrite);
  if (settings.layout.pooling == Pooling::kRows)
    return backward_rows(job, call, g, address(x), address(dx));
  job.statistics = statistics_in<Statistics>(call.statistics, g, settings, kRead);

  const Traversal traversal({address(dx), address(x), &g});
  job.geometry = traversal.geometry();
  job.geometry.set_channels = settings.set_channels;
  job.grad_input = traversal.view(0);
  job.saved = traversal.view(1);
  job.grad_output = traversal.view(2);
  if (!x && ((job.reduces() && job.read_by_reduce() != Saved::kNothing) ||
             (dx && job.read_by_apply() != Saved::kNothing))) {
    reject("input", "be given for these gradients", "an empty list");
  }
  launch(job, g.device);
  traversal.write_back();
}

void update_running_statistics(const UpdateCall& call) {
  if (call.statistics.size() != 1 || call.statistics[0].sizes.size() != 2) {
    reject("statistics", "be one tensor with a row for each channel", "something else");
  }
  const int64_t channels = call.statistics[0].sizes[0];
  const Device& device = call.statistics[0].device;
  const PerChannel state(channels, device);
  launch(
      UpdateJob{channels, state.records<Statistics>("statistics", call.statistics, kRead),
                checked_running(state, call.running_mean, call.running_cov, call.packings, kWrite),
                checked_rule(call.update, device)},
      device);
}

void reduce_moments(const Tensors& input, Layout layout, const Tensors& moments) {
  const ComplexTensor x("input", input, layout, kRead);
  if (moments.empty()) reject("moments", "be given", "None");
  if (layout.pooling != Pooling::kBatch)
    reject("pooling", "be 0 for synchronised statistics", std::to_string(int(layout.pooling)));
  Moments* out = PerChannel(x.channels.size, x.device).records<Moments>("moments", moments, kWrite);
  const Traversal traversal({&x});
  launch(MomentsJob{traversal.geometry(), traversal.view(0), out}, x.device);
}

void test_invertibility(const InvertibilityCall& call) {
  const Device& device = call.flag.device;
  const PerChannel state(call.channels, device);
  const Settings& settings = call.settings;
  InvertibilityJob job{call.channels, call.dtype,
                       checked_parameters(state, call.parameters, settings),
                       single<bool>("flag", call.flag, ElementType::kBool, device)};
  job.moments = state.records<Moments>("moments", call.moments, kRead);
  job.mode = checked_mode(settings);
  job.eps = checked_eps(settings);
  if (!settings.batch_statistics) {
    job.running =
        checked_running(state, call.running_mean, call.running_cov, settings.packings, kRead);
  }
  launch(job, device);
}

}  // namespace complexnorm::binding
