// The kernels of the ops that python/complexnorm/_backends/ops.py declares.
#include "binding/private_ops.h"

#include <cstring>

#include "binding/codes.h"
#include "binding/entry_points.h"

#include "binding/operands.h"
#include "core/jobs.h"

namespace py = pybind11;

namespace complexnorm::binding {
namespace {

// While it lives, torch's profiler sees an entry of this name.
class Profiled {
 public:
  explicit Profiled(const char* name) {
    aoti_record_function_start(name, nullptr, nullptr, 0, &record_);
  }
  Profiled(const Profiled&) = delete;
  Profiled& operator=(const Profiled&) = delete;
  ~Profiled() { aoti_record_function_end(record_); }

 private:
  AtenRecordFunctionHandle record_ = nullptr;
};

List forward_op(const Operands& operands, const Maybe& gathered) {
  const Profiled entry("complexnorm::forward");
  List results = allocate_each_like(operands.input);
  ForwardCall call = operands.forward_call(results);
  call.gathered = described(gathered);
  results.push_back(forward_with_statistics(call));
  return results;
}

StableTensor moments_op(const Operands& operands) {
  const Layout layout = operands.settings.layout;
  const StableTensor moments = allocate_records<Moments>("input", operands.input, layout);
  reduce_moments(described(operands.input), layout, described(moments, Access::kWrite));
  return moments;
}

// Returns the gradients that `needs` asks for. Its fifth flag asks for this rank's sums.
List backward_op(const Operands& operands, const StableTensor& statistics, const List& grad_output,
                 const std::vector<bool>& needs, bool from_output, const Maybe& all_sums) {
  const Profiled entry("complexnorm::backward");
  if (needs.size() != 5) reject("needs", "have 5 entries", std::to_string(needs.size()));
  const Gradients gradients = allocate_gradients(operands, grad_output, needs);
  List own_sums;
  if (needs[4]) {
    const Layout layout = operands.settings.layout;
    own_sums = {allocate_records<AffineGradients>("grad_output", grad_output, layout)};
  }
  BackwardCall call = backward_call(operands, statistics, grad_output, gradients);
  call.saved_is_output = from_output;
  call.own_sums = described(own_sums, Access::kWrite);
  call.all_sums = described(all_sums);
  backward(call);

  List results = gradients.input;
  for (const List& more : {gradients.weight, gradients.bias, gradients.slope, own_sums}) {
    results.insert(results.end(), more.begin(), more.end());
  }
  return results;
}

void test_invertibility_op(const Operands& operands, torch::headeronly::ScalarType dtype,
                           int64_t channels, const Maybe& moments, const StableTensor& flag) {
  test_invertibility({channels, element_type(dtype).dtype, operands.settings, operands.parameters(),
                      described(operands.running_mean), described(operands.running_cov),
                      described(moments), description_of(flag, Access::kWrite)});
}

List mod_relu_op(const List& input, const StableTensor& bias, int64_t layout, int64_t channel_dim,
                 bool by_angle) {
  const List output = allocate_each_like(input);
  mod_relu_forward({{layout, channel_dim},
                    by_angle,
                    described(input),
                    described(bias),
                    described(output, Access::kWrite),
                    {},
                    {},
                    {}});
  return output;
}

// Returns the gradients that are needed, the input's first.
List mod_relu_backward_op(const List& grad_output, const List& input, const StableTensor& bias,
                          int64_t layout, int64_t channel_dim, bool by_angle, bool needs_input,
                          bool needs_bias) {
  List results = allocate_each_like(needs_input ? input : List{});
  const Maybe grad_bias = needs_bias ? Maybe(allocate_like(bias)) : std::nullopt;
  mod_relu_backward({{layout, channel_dim},
                     by_angle,
                     described(input),
                     described(bias),
                     {},
                     described(grad_output),
                     described(results, Access::kWrite),
                     described(grad_bias, Access::kWrite)});
  if (grad_bias) results.push_back(*grad_bias);
  return results;
}

// Whether activation checkpointing is repeating this forward. Only Python can tell, and a compiled
// graph has to ask each time that it runs.
py::handle is_repeat_in_python;  // never released, since the interpreter may be gone by then

bool is_repeat() {
  const py::gil_scoped_acquire gil;
  return is_repeat_in_python().cast<bool>();
}

UpdateCall update_call(const List& running_mean, const List& running_cov, const List& counters,
                       int64_t mean_packing, int64_t cov_packing, std::optional<double> momentum,
                       const Maybe& momentum_tensor, int64_t correction, double eps) {
  return {
      /*statistics=*/{},
      described(running_mean, Access::kWrite),
      described(running_cov, Access::kWrite),
      {Packing::kNative, Packing::kNative, Packing(mean_packing), Packing(cov_packing)},
      {momentum, described(momentum_tensor), described(counters, Access::kWrite), correction, eps}};
}

// Two ops end in the arguments of `update_call`.
template <auto = update_call>
struct Updating;

template <class... Arguments, UpdateCall (*read)(Arguments...)>
struct Updating<read> {
  static void update(const StableTensor& statistics, Arguments... arguments) {
    if (is_repeat()) return;
    UpdateCall call = read(arguments...);
    call.statistics = described(statistics);
    update_running_statistics(call);
  }

  // With the update, if there are running statistics: it has to be checked before the input is
  // lost.
  static StableTensor forward_in_place(const Operands& operands, const Maybe& gathered,
                                       Arguments... arguments) {
    const Profiled entry("complexnorm::forward");
    ForwardCall call = operands.forward_call(operands.input);
    call.gathered = described(gathered);
    if (const UpdateCall update = read(arguments...);
        !update.running_mean.empty() && !is_repeat()) {
      call.running_mean = update.running_mean;
      call.running_cov = update.running_cov;
      call.update = update.update;
    }
    return forward_with_statistics(call);
  }
};

Codes checked_codes(const std::vector<int64_t>& values) {
  if (values.size() * sizeof(int64_t) != sizeof(Codes)) {
    reject("codes", "have an entry for each setting", std::to_string(values.size()));
  }
  Codes codes;
  std::memcpy(&codes, values.data(), sizeof(Codes));
  return codes;
}

// Most of the ops start with the same five arguments, which this gathers for them. The state comes
// in one list, since each list costs a microsecond on its way from Python.
template <auto op>
struct WithOperands;

template <class Result, class... Rest, Result (*op)(const Operands&, Rest...)>
struct WithOperands<op> {
  static Result run(const List& input, const List& state, const std::vector<int64_t>& values,
                    double eps, std::optional<double> negative_slope, Rest... rest) {
    const Codes codes = checked_codes(values);
    auto next = state.begin();
    const auto take = [&](int role) {
      const int64_t count = codes.counts[role];
      if (count < 0 || count > state.end() - next) {
        reject("state", "hold the tensors that the codes count", std::to_string(state.size()));
      }
      next += count;
      return List(next - count, next);
    };
    return op({input, take(0), take(1), take(2), take(3), take(4),
               settings_of(codes, eps, negative_slope)},
              rest...);
  }
};

}  // namespace

void implement_private_ops(torch::stable::detail::StableLibrary& library) {
  library.impl("_forward", TORCH_BOX(&WithOperands<forward_op>::run));
  library.impl("_forward_in_place", TORCH_BOX(&WithOperands<Updating<>::forward_in_place>::run));
  library.impl("_moments", TORCH_BOX(&WithOperands<moments_op>::run));
  library.impl("_backward", TORCH_BOX(&WithOperands<backward_op>::run));
  library.impl("_test_invertibility", TORCH_BOX(&WithOperands<test_invertibility_op>::run));
  library.impl("_modrelu", TORCH_BOX(&mod_relu_op));
  library.impl("_modrelu_backward", TORCH_BOX(&mod_relu_backward_op));
  library.impl("_update", TORCH_BOX(&Updating<>::update));
}

void define_shared_attributes(py::module_& module) {
  static constexpr EntryPoints kEntryPoints{
      statistics_shape,   forward,          backward,         reduce_moments,
      test_invertibility, mod_relu_forward, mod_relu_backward};
  module.attr("entry_points") = py::capsule(&kEntryPoints, EntryPoints::kVersion);
  module.def("use_python",
             [](py::function is_repeat) { is_repeat_in_python = is_repeat.release(); });
}

}  // namespace complexnorm::binding
