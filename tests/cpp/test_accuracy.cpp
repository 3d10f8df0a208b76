// The CPU kernels against the float64 truth, on every instruction set and in every format.
#include <doctest/doctest.h>

#include <cmath>
#include <string>

#include "support/layer.h"

namespace complexnorm::test {
namespace {

const std::vector<Shape> kBothOrders{{3, 2, 37}, {19, 5, 1}};

// Between them, these reach every variant of every loop.
const std::vector<Settings> kEveryLoop{
    {Activation::kNone},
    {Activation::kPrelu},
    {Activation::kPrelu, /*in_place=*/true},
    {Activation::kNone,
     /*in_place=*/false,
     kGlobalStatistics,
     /*affine=*/true,
     {/*input=*/true, /*weight=*/false}},
};

template <class Step>
void check_all(const std::vector<Shape>& shapes, const std::vector<Settings>& layers, Step step) {
  for (const Shape& shape : shapes) {
    for (const Format& format : all_formats()) {
      for (const Settings& settings : layers) {
        const Problem problem(shape, format, settings);
        for (const cpu::InstructionSet* isa : all_isas()) {
          INFO(problem, " on ", std::string(isa->name));
          REQUIRE(first_error(problem, step(problem, Machine{isa})) == "");
        }
      }
    }
  }
}

TEST_CASE("planes of every length are right, whatever is left for the last vector") {
  std::vector<Shape> shapes;
  for (int64_t inner = 1; inner <= 33; ++inner) shapes.push_back({2, 2, inner});
  check_all(shapes, kEveryLoop, step);
}

TEST_CASE("rows of every width are right, whatever is left for the last vector") {
  std::vector<Shape> shapes;
  for (int64_t channels = 1; channels <= 17; ++channels) {
    shapes.push_back({3, channels, 1, /*has_gaps=*/true});
    shapes.push_back({19, channels, 1});
  }
  check_all(shapes, kEveryLoop, step);
}

TEST_CASE("memory between rows and planes is neither used nor changed") {
  check_all({{3, 2, 7, true}, {2, 3, kShortPlane - 1, true}, {2, 3, kShortPlane + 1, true}},
            kEveryLoop, step);
}

TEST_CASE("shapes that span several blocks are right") {
  const std::vector<Shape> shapes{{1, 1, 8193}, {83, 1, 101},      {3, cpu::kMaxColumns + 1, 1},
                                  {3, 53, 5},   {515, 3, 1, true}, {8211, 1, 1}};
  check_all(shapes, {{Activation::kPrelu}}, step);
}

TEST_CASE("every activation is right in every mode, in place and out of place") {
  std::vector<Settings> layers;
  for (const Mode mode :
       {Mode{}, Mode{true, Statistic::kSplit}, Mode{true, Statistic::kWhiten, /*correction=*/1},
        kGlobalStatistics, Mode{false, Statistic::kSplit}}) {
    layers.push_back({Activation::kRelu, /*in_place=*/false, mode});
    for (const bool in_place : {false, true}) {
      layers.push_back({Activation::kNone, in_place, mode});
      layers.push_back({Activation::kLeakyRelu, in_place, mode, /*affine=*/false});
      layers.push_back({Activation::kPrelu, in_place, mode});
    }
  }
  check_all(kBothOrders, layers, step);
}

TEST_CASE("every subset of the gradients is right") {
  std::vector<Settings> layers;
  for (const Mode mode : {Mode{}, kGlobalStatistics}) {
    for (int bits = 1; bits < 16; ++bits) {
      const Gradients wanted{bool(bits & 1), bool(bits & 2), bool(bits & 4), bool(bits & 8)};
      layers.push_back({Activation::kPrelu, /*in_place=*/false, mode, /*affine=*/true, wanted});
      if (!wanted.slope) layers.push_back({Activation::kNone, false, mode, true, wanted});
    }
  }
  check_all(kBothOrders, layers, step);
}

TEST_CASE("synchronised ranks give the result of the whole batch, even if one is empty") {
  const std::vector<Settings> layers{{Activation::kNone}, {Activation::kPrelu, /*in_place=*/true}};
  check_all(kBothOrders, layers, [](const Problem& problem, const Machine& machine) {
    return synchronised_step(problem, machine, {1, 0, problem.shape.outer - 1});
  });
}

TEST_CASE("an empty batch leaves the running statistics alone and has zero gradients") {
  for (const Shape& shape : kBothOrders) {
    const Problem problem(shape, {}, {});
    Layer layer(problem, 0, /*rows=*/0);
    Machine{}.run(layer.forward_job());
    Machine{}.run(layer.backward_job());
    Results results = layer.results();
    CHECK(results["running_mean"] == problem.running_mean);
    CHECK(results["running_cov"] == problem.running_cov);
    CHECK(results["grad_weight"] == Values(problem.weight.size()));
    CHECK(results["grad_bias"] == Values(problem.bias.size()));
  }
}

TEST_CASE("a NaN fills its own channel, spares the others and stays out of the running mean") {
  check_all(kBothOrders, {{Activation::kNone}}, [](Problem problem, const Machine& machine) {
    problem.input[0] = NAN;
    Results results = step(problem, machine);
    CHECK(results["running_mean"][0] == problem.running_mean[0]);
    // Mend channel 0, so that only the others are compared.
    for (const auto& [name, expected] : problem.truth) {
      const size_t rows = name == "output" || name == "grad_input" ? problem.shape.outer : 1;
      const size_t row = expected.size() / rows;
      for (size_t i = 0; i < expected.size(); ++i) {
        if (i % row >= row / problem.shape.channels) continue;
        if (name == "output") REQUIRE(std::isnan(results[name][i]));
        results[name][i] = expected[i];
      }
    }
    return results;
  });
}

TEST_CASE("a singular weight is reported as unfit for working in place") {
  Problem problem(kBothOrders[0], {}, {Activation::kPrelu, /*in_place=*/true});
  const auto is_fit = [&] {
    bool fit;
    cpu::run(InvertibilityJob{problem.shape.channels, problem.format.dtype,
                              Layer(problem).forward_job().parameters, &fit});
    return fit;
  };
  CHECK(is_fit());
  problem.weight[6] = problem.weight[7] = 0;
  CHECK_FALSE(is_fit());
}

}  // namespace
}  // namespace complexnorm::test
