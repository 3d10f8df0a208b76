// Group and layer norm stay within their memory, and give for each set what batch norm gives for a
// channel. All parameters are alike here, so that batch norm's truth serves. The Python tests vary
// them.
#include <doctest/doctest.h>

#include <cmath>
#include <string>

#include "support/buffer.h"
#include "support/machine.h"
#include "support/truth.h"

namespace complexnorm::test {
namespace {

Values repeated(const Values& values, int64_t width, int64_t count) {
  Values result(width * count);
  for (size_t i = 0; i < result.size(); ++i) result[i] = values[i % width];
  return result;
}

Values total(const Values& values, int64_t width) {
  Values sums(width);
  for (size_t i = 0; i < values.size(); ++i) sums[i % width] += values[i];
  return sums;
}

// Each channel is one set. Of the parameters' gradients, only the totals are kept.
Problem sets_as_channels(int64_t sets, int64_t length, Format format, bool has_gaps) {
  Problem problem({1, sets, length, has_gaps}, format, {});
  problem.weight = repeated(problem.weight, 4, sets);
  problem.bias = repeated(problem.bias, 2, sets);
  problem.truth.clear();
  solve(problem);
  Results& truth = problem.truth;
  truth = {{"output", truth["output"]},
           {"grad_input", truth["grad_input"]},
           {"grad_weight", total(truth["grad_weight"], 4)},
           {"grad_bias", total(truth["grad_bias"], 2)}};
  return problem;
}

ChannelArray matrices(Values& v) { return {{&v[0], &v[1], &v[2], &v[3]}, 4, DType::kFloat64}; }
ChannelArray vectors(Values& v) { return {{&v[0], nullptr, nullptr, &v[1]}, 2, DType::kFloat64}; }

// Every array is a heap block of just the size that the jobs may use.
struct Memory {
  Memory(const Problem& problem, int64_t channels)
      : x(problem.shape, problem.format),
        y(x),
        g(x),
        dx(x),
        weight(repeated(problem.weight, 4, channels)),
        bias(repeated(problem.bias, 2, channels)),
        grad_weight(4 * channels, NAN),
        grad_bias(2 * channels, NAN) {
    x.write(problem.input.data());
    g.write(problem.grad_output.data());
  }

  Parameters parameters() { return {matrices(weight), vectors(bias), false, {}, 1}; }
  ParameterGradients gradients() { return {matrices(grad_weight), vectors(grad_bias), {}}; }

  Results results() {
    REQUIRE(y.has_clean_gaps());
    REQUIRE(dx.has_clean_gaps());
    return {{"output", y.read()},
            {"grad_input", dx.read()},
            {"grad_weight", total(grad_weight, 4)},
            {"grad_bias", total(grad_bias, 2)}};
  }

  Buffer x, y, g, dx;
  Values weight, bias, grad_weight, grad_bias;
};

Results layer_norm_step(const Problem& problem, const Machine& machine) {
  const int64_t rows = problem.shape.channels, columns = problem.shape.inner;
  Memory m(problem, columns);
  const Geometry geometry{rows, columns, 1, problem.format.dtype, problem.format.interleaved,
                          false};
  const auto view = [&](Buffer& buffer) {
    const View planes = buffer.view();
    return View{planes.re, planes.im, planes.channel_stride, geometry.step()};
  };
  std::vector<RowStatistics> statistics(rows);
  machine.run(RowForwardJob{geometry, view(m.x), view(m.y), m.parameters(), Statistic::kWhiten,
                            kEps, statistics.data()});
  machine.run(RowBackwardJob{geometry, view(m.g), view(m.x), statistics.data(), m.parameters(),
                             Statistic::kWhiten, view(m.dx), m.gradients()});
  return m.results();
}

struct Groups {
  int64_t batches, groups, members, plane;
};

Results group_norm_step(const Problem& problem, const Groups& shape, const Machine& machine) {
  const int64_t channels = shape.groups * shape.members;
  Memory m(problem, channels);
  const Geometry geometry{
      1,     channels,      shape.plane,  problem.format.dtype, problem.format.interleaved,
      false, shape.batches, shape.members};
  const auto view = [&](Buffer& buffer) {
    const int64_t plane = shape.plane * geometry.step();
    return View{buffer.view().re, buffer.view().im, 0, plane, channels * plane};
  };
  std::vector<Statistics> statistics(geometry.sets());

  ForwardJob forward;
  forward.geometry = geometry;
  forward.input = view(m.x);
  forward.output = view(m.y);
  forward.parameters = m.parameters();
  forward.eps = kEps;
  forward.statistics = statistics.data();
  machine.run(forward);

  BackwardJob backward;
  backward.geometry = geometry;
  backward.grad_output = view(m.g);
  backward.saved = view(m.x);
  backward.statistics = statistics.data();
  backward.parameters = m.parameters();
  backward.grad_input = view(m.dx);
  backward.gradients = m.gradients();
  machine.run(backward);
  return m.results();
}

// Problems that are large enough for threads have only two formats, to save time.
std::vector<Format> formats_for(int64_t samples) {
  if (samples < 1 << 14) return all_formats();
  return {{DType::kFloat32, true}, {DType::kBFloat16, false}};
}

template <class Step>
void check_on_every_machine(const Problem& problem, Step step) {
  for (const cpu::InstructionSet* isa : all_isas()) {
    INFO(problem, " on ", std::string(isa->name));
    const Results alone = step(Machine{isa});
    CHECK(first_error(problem, alone) == "");
    CHECK(have_same_bits(step(Machine{isa, /*threads=*/3}), alone));
  }
}

TEST_CASE("layer norm is right around every size of vector, chunk and piece") {
  const std::pair<int64_t, int64_t> shapes[] = {{1, 2},     {3, 7},   {15, 15}, {17, 17},
                                                {33, 33},   {2, 511}, {3, 513}, {1, 1100},
                                                {131, 130}, {2, 8200}};
  for (const auto& [rows, columns] : shapes) {
    for (const Format format : formats_for(rows * columns)) {
      const Problem problem = sets_as_channels(rows, columns, format, /*has_gaps=*/true);
      check_on_every_machine(
          problem, [&](const Machine& machine) { return layer_norm_step(problem, machine); });
    }
  }
}

TEST_CASE("group norm is right for sets within a block and across blocks") {
  const Groups shapes[] = {{1, 2, 3, 17},  {3, 5, 1, 33}, {2, 3, 5, 1},
                           {2, 1, 131, 3}, {2, 2, 70, 9}, {3, 1, 3, 1901}};
  for (const Groups& shape : shapes) {
    const int64_t sets = shape.batches * shape.groups, length = shape.members * shape.plane;
    for (const Format format : formats_for(sets * length)) {
      const Problem problem = sets_as_channels(sets, length, format, /*has_gaps=*/false);
      check_on_every_machine(problem, [&](const Machine& machine) {
        return group_norm_step(problem, shape, machine);
      });
    }
  }
}

}  // namespace
}  // namespace complexnorm::test
