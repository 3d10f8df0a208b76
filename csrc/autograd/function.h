// The node that a forward leaves in autograd's graph.
#pragma once

#include <ATen/record_function.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/utils/pybind.h>

#include <string>

#include "autograd/tensors.h"
#include "binding/codes.h"

namespace complexnorm::autograd {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The arguments that can have a gradient, in the order of the node's edges.
enum Role { kInput, kWeight, kBias, kSlope, kRoles };
template <class T>
using ByRole = std::array<T, kRoles>;

// What backward needs besides tensors. The node keeps it as one string, since compiled autograd
// would turn a bare number into a symbol. That string is also a cache key, so there is no padding.
struct Plan {
  binding::Codes codes;
  double eps, negative_slope;
  int64_t has_negative_slope;
  int64_t in_place;
  ByRole<int64_t> counts;  // of tensors

  std::optional<double> slope() const {
    return has_negative_slope ? std::optional(negative_slope) : std::nullopt;
  }
  binding::Settings settings() const { return binding::settings_of(codes, eps, slope()); }
};

// Two letters for each byte, since the string may pass through Python as text.
template <class Plan>
std::string to_text(const Plan& plan) {
  const auto bytes = bit_cast<std::array<uint8_t, sizeof(Plan)>>(plan);
  std::array<char, 2 * sizeof(Plan)> text;
  for (size_t i = 0; i < bytes.size(); ++i) {
    text[i] = '@' | bytes[i] >> 4;
    text[bytes.size() + i] = '@' | (bytes[i] & 15);
  }
  return {text.data(), text.size()};
}

template <class Plan>
Plan from_text(const std::string& text) {
  std::array<uint8_t, sizeof(Plan)> bytes;
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = text[i] << 4 | (text[bytes.size() + i] & 15);
  return bit_cast<Plan>(bytes);
}

// The functions that Python passes in at load. They are never released, since the interpreter may
// be gone by then.
struct PythonFunctions {
  py::handle is_repeat, under_mode, backward, mod_relu_backward;
};
inline PythonFunctions python;

// Only a python_error keeps its Python type on the way through autograd's engine.
template <class... Arguments>
variable_list call_in_backward(py::handle function, const Arguments&... arguments) {
  const py::gil_scoped_acquire gil;
  try {
    return function(arguments...).template cast<variable_list>();
  } catch (py::error_already_set& error) {
    error.restore();
    python_error persisted;
    persisted.persist();
    throw persisted;
  }
}

// A forward that has run.
struct Outcome {
  Plan plan;
  Owned output;
  at::Tensor statistics;
  bool keeps_input;
  AutogradContext* context = nullptr;  // of its node, once it has one
};

struct Backward {
  Plan plan;
  ByRole<at::TensorList> saved;  // the input's list is empty if no gradient depends on it
  const at::Tensor& statistics;
  at::TensorList grad_output;
  ByRole<bool> needs;

  bool works_from_output() const { return plan.in_place && !saved[kInput].empty(); }
};

// Both of these return the gradients that are needed, in the order of their roles.

inline std::optional<variable_list> backward_by_kernels(const Backward& b) {
  ByRole<Owned> gradients;
  const bool accepted = is_accepted([&] {
    RECORD_FUNCTION("complexnorm::backward", c10::ArrayRef<const c10::IValue>());
    for (int role = 0; role < kRoles; ++role) {
      const at::TensorList models = b.saved[role].empty() ? b.grad_output : b.saved[role];
      if (b.needs[role]) gradients[role] = allocate_each_like(borrow(models));
    }
    const auto read = [&](Role role) { return described(borrow(b.saved[role])); };
    const auto written = [&](Role role) {
      return described(borrow(gradients[role]), Access::kWrite);
    };
    binding::BackwardCall call;
    call.settings = b.plan.settings();
    call.grad_output = described(borrow(b.grad_output));
    call.saved = read(kInput);
    call.saved_is_output = b.works_from_output();
    call.statistics = described(&b.statistics);
    call.parameters = {read(kWeight), read(kBias), read(kSlope)};
    call.grad_input = written(kInput);
    call.gradients = {written(kWeight), written(kBias), written(kSlope)};
    kernels_for(b.statistics)->backward(call);
  });
  if (!accepted) return std::nullopt;
  variable_list all;
  all.reserve(8);
  for (Owned& each : gradients) std::move(each.begin(), each.end(), std::back_inserter(all));
  return all;
}

// For higher derivatives, batched gradients, compiled autograd and modes that began after forward.
inline variable_list backward_by_python(const Backward& b) {
  binding::Codes codes = b.plan.codes;
  variable_list state;
  for (const Role role : {kWeight, kBias, kSlope}) {
    codes.counts[role - kWeight] = b.saved[role].size();
    state.insert(state.end(), b.saved[role].begin(), b.saved[role].end());
  }
  const auto values = bit_cast<std::array<int64_t, sizeof(codes) / sizeof(int64_t)>>(codes);
  const std::tuple operands{b.saved[kInput].vec(), state, values, b.plan.eps, b.plan.slope()};
  return call_in_backward(python.backward, operands, b.statistics, b.grad_output.vec(), b.needs,
                          b.works_from_output());
}

struct Normalize : torch::autograd::Function<Normalize> {
  static constexpr bool is_traceable = true;  // by compiled autograd

  static variable_list forward(AutogradContext* ctx, at::TensorList operands, Outcome* ran) {
    Outcome& outcome = *ran;
    outcome.context = ctx;
    const Plan& plan = outcome.plan;
    const at::TensorList kept = operands.slice(outcome.keeps_input ? 0 : plan.counts[kInput]);
    variable_list saved(kept.size() + 1, outcome.statistics);
    std::copy(kept.begin(), kept.end(), saved.begin());
    // Mostly backward needs only the bias's shape. As with torch's layers, it may
    // then be written to in the meantime, so this saves an alias with a version of its own.
    if (!plan.has_negative_slope && !plan.counts[kSlope] &&
        !(plan.in_place && outcome.keeps_input)) {
      const auto end = saved.end() - 1;
      std::transform(end - plan.counts[kBias], end, end - plan.counts[kBias],
                     std::mem_fn(&at::Tensor::variable_data));
    }
    if (plan.in_place) ctx->mark_dirty({outcome.output.begin(), outcome.output.end()});
    ctx->save_for_backward(std::move(saved));
    ctx->saved_data["plan"] = to_text(plan);
    return {outcome.output.begin(), outcome.output.end()};
  }

  static variable_list backward(AutogradContext* ctx, variable_list grad_output) {
    const variable_list saved = ctx->get_saved_variables();
    const Plan plan = from_text<Plan>(ctx->saved_data["plan"].toStringRef());
    Backward b{plan, {}, saved.back(), grad_output, {}};
    const ByRole<int64_t>& counts = b.plan.counts;
    at::TensorList rest(saved.data(), saved.size() - 1);
    for (const Role role : {kSlope, kBias, kWeight}) {
      b.saved[role] = rest.slice(rest.size() - counts[role]);
      rest = rest.slice(0, rest.size() - counts[role]);
    }
    b.saved[kInput] = rest;
    size_t edges = 0;
    for (int role = 0; role < kRoles; ++role) {
      for (int64_t i = 0; i < counts[role]; ++i) b.needs[role] |= ctx->needs_input_grad(edges++);
    }

    std::optional<variable_list> needed;
    if (suits_backward_kernels(saved, grad_output)) needed = backward_by_kernels(b);
    if (!needed) needed = backward_by_python(b);

    variable_list gradients;
    gradients.reserve(edges + 1);
    for (size_t role = 0, next = 0; role < kRoles; ++role) {
      for (int64_t i = 0; i < counts[role]; ++i) {
        gradients.push_back(b.needs[role] ? std::move(needed->at(next++)) : at::Tensor());
      }
    }
    gradients.emplace_back();  // for `outcome`
    return gradients;
  }
};

}  // namespace complexnorm::autograd
