// The two public ops, called through LibTorch's dispatcher as a C++ program would.
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>

#undef CHECK  // c10's logging has one too
#include <doctest/doctest.h>

#include "support/problem.h"

namespace complexnorm::test {
namespace {

using at::Tensor;
using Parts = std::vector<Tensor>;
using Arguments = std::map<std::string, c10::IValue>;

// Takes the arguments that the op's schema names.
torch::jit::Stack call(const char* name, const Arguments& arguments) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  torch::jit::Stack stack;
  for (const auto& argument : op.schema().arguments()) {
    // A boxed call on the stable ABI moves the tensors out of its lists, so it gets copies.
    const c10::IValue& value = arguments.at(argument.name());
    stack.push_back(value.isList() ? value.toList().copy() : value);
  }
  op.callBoxed(stack);
  return stack;
}

constexpr char kForward[] = "complexnorm::batch_norm";
constexpr char kBackward[] = "complexnorm::batch_norm_backward";

Tensor to_tensor(const Values& values, at::IntArrayRef shape) {
  return at::from_blob(const_cast<double*>(values.data()), shape, at::kDouble).clone();
}

Values to_values(const Tensor& tensor) {
  const Tensor dense = tensor.to(at::kDouble).contiguous();
  return {dense.const_data_ptr<double>(), dense.const_data_ptr<double>() + dense.numel()};
}

enum class Strides { kContiguous, kChannelsLast, kReversed, kEveryOther };

Tensor with_strides(const Tensor& t, Strides strides) {
  switch (strides) {
    case Strides::kContiguous: return t.contiguous();
    case Strides::kChannelsLast: return t.transpose(1, 2).contiguous().transpose(1, 2);
    case Strides::kReversed: return t.transpose(0, -1).contiguous().transpose(0, -1);
    default: return at::cat({t, t}, 2).slice(2, 1, std::nullopt, 2).copy_(t);
  }
}

enum class Form { kComplex, kPair, kLast, kHalves };

Parts to_parts(const Problem& problem, const Values& values, Form form, Strides strides) {
  const at::ScalarType dtypes[] = {at::kHalf, at::kBFloat16, at::kFloat, at::kDouble};
  const Shape& shape = problem.shape;
  const Tensor pairs = to_tensor(values, {shape.outer, shape.channels, shape.inner, 2})
                           .to(dtypes[int(problem.format.dtype)]);
  switch (form) {
    case Form::kComplex: return {with_strides(at::view_as_complex(pairs), strides)};
    case Form::kPair:
      return {with_strides(pairs.select(3, 0), strides), pairs.select(3, 1).contiguous()};
    case Form::kLast: return {with_strides(pairs, strides)};
    default: return {with_strides(at::cat(pairs.unbind(3), 1), strides)};
  }
}

Values from_parts(const Parts& parts, Form form) {
  switch (form) {
    case Form::kComplex: return to_values(at::view_as_real(parts.at(0)));
    case Form::kPair: return to_values(at::stack(parts, 3));
    case Form::kLast: return to_values(parts.at(0));
    default: return to_values(at::stack(parts.at(0).chunk(2, 1), 3));
  }
}

// For both ops, except `statistics`.
Arguments arguments_for(const Problem& problem, Form form = Form::kComplex, Strides of_input = {},
                        Strides of_gradient = {}) {
  const auto& [activation, in_place, mode, affine, wanted] = problem.settings;
  const int64_t channels = problem.shape.channels;
  const auto only_if = [](bool present, c10::IValue v) { return present ? v : c10::IValue(); };
  const bool learns_slope = activation == Activation::kPrelu;
  return {
      {"input", to_parts(problem, problem.input, form, of_input)},
      {"grad_output", to_parts(problem, problem.grad_output, form, of_gradient)},
      {"weight",
       only_if(affine, with_strides(to_tensor(problem.weight, {channels, 2, 2}), of_input))},
      {"bias", only_if(affine, to_tensor(problem.bias, {channels, 2}))},
      {"slope", only_if(learns_slope, to_tensor(problem.slope, {channels}))},
      {"negative_slope",
       only_if(activation != Activation::kNone && !learns_slope, problem.slope[0])},
      {"running_mean",
       only_if(!mode.batch_statistics, to_tensor(problem.running_mean, {channels, 2}))},
      {"running_cov",
       only_if(!mode.batch_statistics, to_tensor(problem.running_cov, {channels, 2, 2}))},
      {"output_mask", c10::List<bool>({wanted.input, wanted.weight, wanted.bias, wanted.slope})},
      {"eps", kEps},
      {"batch_statistics", mode.batch_statistics},
      {"whiten", mode.statistic == Statistic::kWhiten},
      {"correction", mode.correction},
      {"layout", form == Form::kLast     ? 1
                 : form == Form::kHalves ? 2
                                         : 0},
      {"channel_dim", 1},
  };
}

void check_step(const Problem& problem, Form form, Arguments arguments, bool keeps_input = true) {
  const auto forward = call(kForward, arguments);
  arguments["statistics"] = forward[1];
  if (!keeps_input) arguments["input"] = Parts{};
  const auto backward = call(kBackward, arguments);

  Results results{{"output", from_parts(forward[0].toTensorVector(), form)},
                  {"statistics", to_values(forward[1].toTensor())}};
  const Parts grad_input = backward[0].toTensorVector();
  if (!grad_input.empty()) results["grad_input"] = from_parts(grad_input, form);
  const char* const names[] = {"grad_weight", "grad_bias", "grad_slope"};
  for (int i = 0; i < 3; ++i) {
    if (!backward[i + 1].isNone()) results[names[i]] = to_values(backward[i + 1].toTensor());
  }
  // The ops are functional, so they have no running statistics to return.
  for (const char* name : {"running_mean", "running_cov"}) results[name] = problem.truth.at(name);
  INFO(problem);
  CHECK(first_error(problem, results) == "");
  CHECK(results.size() == problem.truth.size());
}

TEST_CASE("every form is right, with any strides of input and gradient") {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64}) {
    const Problem problem({3, 5, 19}, {dtype}, {Activation::kPrelu});
    for (const Form form : {Form::kComplex, Form::kPair, Form::kLast, Form::kHalves}) {
      if (form == Form::kComplex && dtype == DType::kBFloat16) continue;  // torch has no such dtype
      for (int strides = 0; strides < 16; ++strides) {
        INFO("form ", int(form), ", strides ", strides / 4, " and ", strides % 4);
        check_step(problem, form,
                   arguments_for(problem, form, Strides(strides / 4), Strides(strides % 4)));
      }
    }
  }
}

TEST_CASE("every mode and activation is right") {
  for (const Mode mode :
       {Mode{}, Mode{true, Statistic::kSplit, /*correction=*/1}, kGlobalStatistics}) {
    for (const auto activation : {Activation::kNone, Activation::kRelu, Activation::kLeakyRelu}) {
      const bool affine = activation != Activation::kRelu;
      const Problem problem({3, 5, 19}, {}, {activation, /*in_place=*/false, mode, affine});
      check_step(problem, Form::kComplex, arguments_for(problem));
    }
  }
}

TEST_CASE("torch's threads and allocator serve a call that outgrows the arena") {
  at::set_num_threads(3);
  const Problem problem({20, 1000, 1}, {}, {});
  check_step(problem, Form::kComplex, arguments_for(problem));
}

TEST_CASE("backward does without the input where the gradients do not depend on it") {
  for (const Settings settings :
       {Settings{Activation::kNone, false, kGlobalStatistics, true, {true, /*weight=*/false}},
        Settings{Activation::kNone, false, Mode{}, true, {/*input=*/false, /*weight=*/false}}}) {
    const Problem problem({3, 5, 19}, {}, settings);
    check_step(problem, Form::kComplex, arguments_for(problem), /*keeps_input=*/false);
  }
}

TEST_CASE("a bad argument is named in an exception") {
  const Problem problem({3, 5, 19}, {}, {Activation::kPrelu});
  Arguments good = arguments_for(problem);
  const Tensor x = good["input"].toTensorVector()[0], weight = good["weight"].toTensor();
  const Tensor statistics = call(kForward, good)[1].toTensor();
  good["statistics"] = statistics;

  const auto check_rejected = [&](const char* op, const std::string& name, c10::IValue value) {
    Arguments arguments = good;
    arguments[name] = value;
    INFO(std::string(op), " with a bad ", name);
    CHECK_THROWS_WITH(call(op, arguments), doctest::Contains("complexnorm: expected"));
    CHECK_THROWS_WITH(call(op, arguments), doctest::Contains(name.c_str()));
  };
  for (const char* op : {kForward, kBackward}) {
    check_rejected(op, "input", Parts{});
    check_rejected(op, "input", Parts{x, x, x});
    check_rejected(op, "input", Parts{x.flatten()});
    check_rejected(op, "input", Parts{x.abs()});
    check_rejected(op, "weight", weight.slice(0, 1));
    check_rejected(op, "weight", weight.to(at::kLong));
    check_rejected(op, "bias", weight);
    check_rejected(op, "slope", weight.flatten());
    check_rejected(op, "negative_slope", 0.5);
    check_rejected(op, "correction", 2);
    check_rejected(op, "layout", 3);
    check_rejected(op, "channel_dim", 3);
  }
  check_rejected(kForward, "eps", 0.0);
  check_rejected(kForward, "running_cov", weight);
  check_rejected(kBackward, "statistics", statistics.slice(0, 1));
  check_rejected(kBackward, "statistics", statistics.to(at::kFloat));
  check_rejected(kBackward, "output_mask", c10::List<bool>({true}));
  check_rejected(kBackward, "weight", c10::IValue());
}

}  // namespace
}  // namespace complexnorm::test
