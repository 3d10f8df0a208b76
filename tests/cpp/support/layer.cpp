#include "support/layer.h"

#include <cmath>
#include <stdexcept>

namespace complexnorm::test {
namespace {

// `width` is 1, 2 or 4 values per channel.
ChannelArray array(const Values& values, int64_t width, bool present = true) {
  if (!present) return {};
  double* const first = const_cast<double*>(values.data());
  if (width == 4) return {{first, first + 1, first + 2, first + 3}, width, DType::kFloat64};
  return {{first, nullptr, nullptr, first + width - 1}, width, DType::kFloat64};
}

// Puts the results of the next rank with those of the ranks before it.
void combine(Results& total, const Results& rank) {
  for (const auto& [name, values] : rank) {
    Values& all = total[name];
    if (all.empty() || name == "output" || name == "grad_input") {
      all.insert(all.end(), values.begin(), values.end());
    } else if (name.rfind("grad_", 0) == 0) {
      for (size_t i = 0; i < values.size(); ++i) all[i] += values[i];
    } else if (all != values) {
      throw std::logic_error("the ranks disagree on " + name);
    }
  }
}

}  // namespace

Layer::Layer(const Problem& problem, int64_t first_row, int64_t rows)
    : problem_(problem),
      input_({rows, problem.shape.channels, problem.shape.inner, problem.shape.has_gaps},
             problem.format),
      output_(input_),
      grad_output_(input_),
      grad_input_(input_) {
  const int64_t channels = problem.shape.channels;
  const int64_t skipped = 2 * first_row * channels * problem.shape.inner;
  input_.write(problem.input.data() + skipped);
  grad_output_.write(problem.grad_output.data() + skipped);
  per_channel_["running_mean"] = problem.running_mean;
  per_channel_["running_cov"] = problem.running_cov;
  per_channel_["statistics"].assign(channels * sizeof(Statistics) / sizeof(double), NAN);
  per_channel_["grad_weight"].assign(4 * channels, NAN);
  per_channel_["grad_bias"].assign(2 * channels, NAN);
  per_channel_["grad_slope"].assign(channels, NAN);
}

Parameters Layer::parameters() const {
  const Settings& settings = problem_.settings;
  const bool learns_slope = settings.activation == Activation::kPrelu;
  return {array(problem_.weight, 4, settings.affine), array(problem_.bias, 2, settings.affine),
          settings.activation != Activation::kNone, array(problem_.slope, 1, learns_slope),
          learns_slope ? 1 : problem_.slope[0]};
}

MomentsJob Layer::moments_job(Moments* moments) {
  return {input_.geometry(), input_.view(), moments};
}

ForwardJob Layer::forward_job() {
  ForwardJob job;
  job.geometry = input_.geometry();
  job.input = input_.view();
  job.output = output().view();
  job.parameters = parameters();
  job.mode = problem_.settings.mode;
  job.eps = kEps;
  job.running.mean = array(per_channel_["running_mean"], 2);
  job.running.covariance = array(per_channel_["running_cov"], 4);
  job.update_rule.momentum = kMomentum;
  job.statistics = reinterpret_cast<Statistics*>(per_channel_["statistics"].data());
  return job;
}

BackwardJob Layer::backward_job() {
  const Settings& settings = problem_.settings;
  const Gradients& wanted = settings.wanted;
  const ForwardJob forward = forward_job();
  BackwardJob job;
  job.geometry = forward.geometry;
  job.statistics = forward.statistics;
  job.parameters = forward.parameters;
  job.mode = forward.mode;
  job.grad_output = grad_output_.view();
  if (job.parameters.activated || wanted.weight || (wanted.input && job.mode.batch_statistics)) {
    job.saved = input_.view();
    job.saved_is_output = settings.in_place;
  }
  if (wanted.input) job.grad_input = grad_input_.view();
  job.gradients.weight = array(per_channel_["grad_weight"], 4, wanted.weight);
  job.gradients.bias = array(per_channel_["grad_bias"], 2, wanted.bias);
  job.gradients.slope = array(per_channel_["grad_slope"], 1, wanted.slope);
  return job;
}

Results Layer::results() {
  if (!output().has_clean_gaps() || !grad_input_.has_clean_gaps()) {
    throw std::logic_error("a kernel wrote between the samples");
  }
  Results results = per_channel_;
  results["output"] = output().read();
  results["grad_input"] = grad_input_.read();
  return results;
}

Results step(const Problem& problem, const Machine& machine) {
  Layer layer(problem);
  machine.run(layer.forward_job());
  machine.run(layer.backward_job());
  return layer.results();
}

Results synchronised_step(const Problem& problem, const Machine& machine,
                          const std::vector<int64_t>& rows) {
  const int64_t channels = problem.shape.channels, ranks = rows.size();
  std::vector<Layer> layers;
  std::vector<Moments> gathered(ranks * channels);
  for (int64_t rank = 0, first_row = 0; rank < ranks; first_row += rows[rank++]) {
    Layer& layer = layers.emplace_back(problem, first_row, rows[rank]);
    machine.run(layer.moments_job(&gathered[rank * channels]));
  }

  std::vector<AffineGradients> own_sums(channels), all_sums(channels);
  for (Layer& layer : layers) {
    ForwardJob forward = layer.forward_job();
    forward.gathered = gathered.data();
    forward.ranks = ranks;
    machine.run(forward);

    BackwardJob reduce = layer.backward_job();
    reduce.grad_input = {};
    reduce.own_sums = own_sums.data();
    machine.run(reduce);
    for (int64_t c = 0; c < channels; ++c) {
      all_sums[c] = {all_sums[c].weight + own_sums[c].weight, all_sums[c].bias + own_sums[c].bias};
    }
  }

  Results total;
  for (Layer& layer : layers) {
    BackwardJob apply = layer.backward_job();
    apply.gradients = {};
    apply.all_sums = all_sums.data();
    machine.run(apply);
    combine(total, layer.results());
  }
  return total;
}

}  // namespace complexnorm::test
