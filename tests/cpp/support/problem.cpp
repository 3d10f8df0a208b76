#include "support/problem.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>
#include <sstream>

#include "support/truth.h"

namespace complexnorm::test {
namespace {

double rounded(double value, DType dtype) {
  return with_stored_type(
      dtype, [&](auto stored) { return to_double(round_to<decltype(stored)>(value)); });
}

// Uniform within `radius` of each centre, `count` times over.
Values scatter(std::minstd_rand& random, int64_t count, const Values& centres, double radius) {
  Values values;
  for (int64_t i = 0; i < count; ++i) {
    for (const double centre : centres) {
      values.push_back(centre + radius * (2.0 * random() / random.max() - 1));
    }
  }
  return values;
}

// The parts correlate with each other, and the gradient with the input. With an independent
// gradient, the terms that pass through the statistics would nearly vanish and hide their errors.
void draw_samples(Problem& problem, std::minstd_rand& random) {
  const Shape& shape = problem.shape;
  const int64_t count = shape.outer * shape.channels * shape.inner;
  const Values means = scatter(random, shape.channels, {2, -1}, 1);
  Values &x = problem.input, &g = problem.grad_output;
  x = scatter(random, count, {0, 0}, 1);
  g = scatter(random, count, {0.25, -0.25}, 0.5);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t channel = i / shape.inner % shape.channels;
    x[2 * i + 1] += x[2 * i] * (channel % 3 - 0.75) / 2;
    for (const int part : {0, 1}) g[2 * i + part] += x[2 * i + 1 - part] * (part + 1) / 4;
    for (const int part : {0, 1}) x[2 * i + part] += means[2 * channel + part];
  }
  for (double& value : x) value = rounded(value, problem.format.dtype);
  for (double& value : g) value = rounded(value, problem.format.dtype);
}

double unit_roundoff(DType dtype) {
  switch (dtype) {
    case DType::kFloat16: return 0x1p-11;
    case DType::kBFloat16: return 0x1p-8;
    case DType::kFloat32: return 0x1p-24;
    default: return 0x1p-53;
  }
}

struct Tolerance {
  double absolute, relative;
};

// Every term is below about 8, so 64 unit roundoffs allow for the 8 roundings on the way to it.
// In float64 the truth's own plain sums are the less accurate side.
Tolerance tolerance(const Problem& problem, const std::string& name) {
  constexpr double kInFloat64 = 0x1p-40, kInFloat32 = 64 * 0x1p-24;
  if (name == "statistics" || name == "running_mean" || name == "running_cov") {
    // The moments of 16-bit data are summed in float32, 16 samples at a time. So are those of
    // float32 data, from 32 packs on.
    const bool is_long = problem.shape.outer * problem.shape.inner >= 32 * 4;
    const int64_t bytes = size_of(problem.format.dtype);
    return {bytes == 2 || (bytes == 4 && is_long) ? kInFloat32 : kInFloat64, 0};
  }
  const double storage = unit_roundoff(problem.format.dtype);
  double per_sample = problem.format.dtype == DType::kFloat64 ? kInFloat64 : kInFloat32;
  if (name == "output") return {per_sample, storage};
  // In place, backward sees the samples only as the output's rounding left them.
  if (problem.settings.in_place && name != "grad_bias") per_sample += 8 * storage;
  if (name == "grad_input") return {per_sample, storage};
  return {per_sample * problem.shape.outer * problem.shape.inner, 0};
}

}  // namespace

std::vector<Format> all_formats() {
  std::vector<Format> formats;
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64}) {
    formats.insert(formats.end(), {{dtype, true}, {dtype, false}});
  }
  return formats;
}

Problem::Problem(Shape shape, Format format, Settings layer)
    : shape(shape), format(format), settings(layer) {
  const int64_t channels = shape.channels;
  const bool affine = settings.affine, learns_slope = settings.activation == Activation::kPrelu;
  const double slopes[] = {1, 0, 0.125, 0.5};  // in the order of Activation
  settings.wanted.weight &= affine;
  settings.wanted.bias &= affine;
  settings.wanted.slope &= learns_slope;

  std::minstd_rand random;
  draw_samples(*this, random);
  weight = scatter(random, channels, {1, 0, 0, 1}, affine ? 0.25 : 0);
  bias = scatter(random, channels, {0, 0}, affine ? 0.5 : 0);
  slope = scatter(random, channels, {slopes[int(settings.activation)]}, learns_slope ? 0.25 : 0);
  running_mean = scatter(random, channels, {2, -1}, 0.5);
  running_cov = scatter(random, channels, {1, 0.25, 0.25, 0.75}, 0.25);
  for (int64_t c = 0; c < channels; ++c) running_cov[4 * c + 2] = running_cov[4 * c + 1];
  solve(*this);
}

std::ostream& operator<<(std::ostream& out, const Problem& problem) {
  const char* const dtypes[] = {"float16", "bfloat16", "float32", "float64"};
  const char* const activations[] = {"no activation", "ReLU", "LeakyReLU", "PReLU"};
  const auto& [outer, channels, inner, has_gaps] = problem.shape;
  const auto& [activation, in_place, mode, affine, wanted] = problem.settings;
  return out << outer << " x " << channels << " x " << inner << (has_gaps ? " with gaps, " : ", ")
             << (problem.format.interleaved ? "interleaved " : "split ")
             << dtypes[int(problem.format.dtype)] << ", " << activations[int(activation)]
             << ", in_place " << in_place << ", batch_statistics " << mode.batch_statistics
             << ", statistic " << int(mode.statistic) << ", correction " << mode.correction
             << ", affine " << affine << ", gradients " << wanted.input << wanted.weight
             << wanted.bias << wanted.slope;
}

std::string first_error(const Problem& problem, const Results& results) {
  for (const auto& [name, expected] : problem.truth) {
    const auto found = results.find(name);
    if (found == results.end() || found->second.size() != expected.size()) {
      return name + " is missing or has the wrong size";
    }
    const auto [absolute, relative] = tolerance(problem, name);
    for (size_t i = 0; i < expected.size(); ++i) {
      const double value = found->second[i];
      if (std::abs(value - expected[i]) <= absolute + relative * std::abs(expected[i])) continue;
      std::ostringstream text;
      text.precision(17);
      text << name << "[" << i << "] is " << value << ", not " << expected[i];
      return text.str();
    }
  }
  return "";
}

bool have_same_bits(const Results& a, const Results& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), [](const auto& x, const auto& y) {
    const Values &p = x.second, &q = y.second;
    return x.first == y.first && p.size() == q.size() &&
           (p.empty() || std::memcmp(p.data(), q.data(), p.size() * sizeof(double)) == 0);
  });
}

}  // namespace complexnorm::test
