// The fast path: the common call from Python to the kernels and back, all in C++.
//
// torch's stable ABI has no autograd, so this is built for one exact torch. It holds no kernel and
// includes no CUDA header. Whatever it does not serve it hands back, before it has changed
// anything.
#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/autograd/graph_task.h>

#include "autograd/in_place.h"
#include "autograd/mod_relu.h"
#include "autograd/reading.h"

namespace complexnorm::autograd {
namespace {

// Python knows which function modes count. The one that sets a default device does not.
bool under_function_mode() {
  return at::impl::torch_function_mode_enabled() && python.under_mode().cast<bool>();
}

// Activation checkpointing repeats a forward within a backward, where a hook may run one too.
bool is_repeat() {
  return torch::autograd::get_current_graph_task_id() != -1 && python.is_repeat().cast<bool>();
}

// As `backward_reads_samples` in python/complexnorm/_core/call.py.
bool backward_reads_samples(const Call& call) {
  const Plan& plan = call.plan;
  return any_requires_grad(call.operands[kWeight]) ||
         (any_requires_grad(call.operands[kInput]) && plan.codes.batch_statistics) ||
         plan.counts[kSlope] || plan.has_negative_slope ||
         binding::Pooling(plan.codes.pooling) == binding::Pooling::kRows;
}

// A small call on the CPU is over before another thread could have made use of the GIL.
template <class Work>
void without_gil_if_long(const at::Tensor& input, Work work) {
  if (input.is_cpu() && input.numel() <= 8192) return work();
  const py::gil_scoped_release other_threads_may_run;
  work();
}

// Leaves the outcome without output if the call is one to hand back.
void run(const Call& call, const binding::EntryPoints& kernels, bool records, Outcome& outcome) {
  RECORD_FUNCTION("complexnorm::forward", c10::ArrayRef<const c10::IValue>());
  const bool updates = call.update && !is_repeat();
  const Access to_running = updates ? Access::kWrite : Access::kRead;
  const Borrowed& input = call.operands[kInput];
  binding::ForwardCall forward;
  forward.settings = call.plan.settings();
  forward.input = described(input);
  forward.parameters = {described(call.operands[kWeight]), described(call.operands[kBias]),
                        described(call.operands[kSlope])};
  forward.running_mean = described(call.running_mean, to_running);
  forward.running_cov = described(call.running_cov, to_running);
  if (updates) {
    forward.update = call.update;
    forward.update->counters = described(call.counters, Access::kWrite);
  }
  if (records || (updates && !call.update->momentum)) {
    const auto sizes = kernels.statistics_shape(forward.input, forward.settings);
    outcome.statistics = allocate(sizes, {sizes[1], 1}, at::kDouble, input[0]->device());
    forward.statistics = described(&outcome.statistics, Access::kWrite);
  }
  at::Tensor moments;
  without_gil_if_long(*input[0], [&] {
    if (call.plan.in_place && outcome.keeps_input) {
      if (!can_work_from_output(call, forward, kernels, moments)) return;
      if (moments.defined() && forward.settings.batch_statistics)
        forward.gathered = described(&moments);
    }
    if (call.plan.in_place) {
      for (const at::Tensor* x : input) outcome.output.push_back(*x);
    } else {
      outcome.output = allocate_each_like(input);
    }
    forward.output = described(borrow(outcome.output), Access::kWrite);
    kernels.forward(forward);
  });
}

bool read_call(PyObject* const* arguments, Call& call) try {
  const py::handle input = arguments[0], form = arguments[1], spec = arguments[2],
                   state = arguments[3];
  if (!(read_input(input, call.operands[kInput]) && read_spec(spec, call) &&
        read_state(state, call) && read_form(form, call))) {
    return false;
  }
  for (int role = 0; role < kRoles; ++role) call.plan.counts[role] = call.operands[role].size();
  return true;
} catch (const py::cast_error&) {
  return false;
}

py::object to_python(const at::Tensor& tensor) {
  PyObject* const object = THPVariable_Wrap(tensor);
  if (!object) throw python_error();
  return py::reinterpret_steal<py::object>(object);
}

py::object to_python(const Owned& output) {
  if (output.size() == 1) return to_python(output[0]);
  return py::make_tuple(to_python(output[0]), to_python(output[1]));
}

bool autograd_records() { return at::GradMode::is_enabled() && !c10::InferenceMode::is_enabled(); }

// Takes the input, a Form, a Spec and a State. Returns the output and the statistics, or None.
PyObject* normalize(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_INTERNAL_ASSERT(count == 4);
  Call call;
  if (thread_is_watched() || under_function_mode() || !read_call(arguments, call)) Py_RETURN_NONE;
  const binding::EntryPoints* const kernels = kernels_for(*call.operands[kInput][0]);
  const bool records = autograd_records() &&
                       std::any_of(call.operands.begin(), call.operands.end(), any_requires_grad);
  if (records && std::any_of(call.operands.begin(), call.operands.end(), any_is_inference)) {
    Py_RETURN_NONE;  // saving it would raise, and only after the running statistics have moved
  }
  if (call.plan.in_place && !may_overwrite(call, records)) Py_RETURN_NONE;
  Outcome outcome{call.plan, {}, {}, records && backward_reads_samples(call)};
  if (!kernels || !is_accepted([&] { run(call, *kernels, records, outcome); })) Py_RETURN_NONE;
  if (outcome.output.empty()) Py_RETURN_NONE;

  if (records) {
    c10::SmallVector<at::Tensor, 8> operands;
    for (const Borrowed& each : call.operands) {
      for (const at::Tensor* tensor : each) operands.push_back(*tensor);
    }
    const variable_list output = Normalize::apply(at::TensorList(operands), &outcome);
    outcome.context->mark_dirty(
        {});  // the mark has done its work, and compiled autograd refuses it
    outcome.output.assign(output.begin(), output.end());
  } else if (call.plan.in_place) {
    for (const at::Tensor& y : outcome.output) {
      if (!y.is_inference()) torch::autograd::impl::bump_version(y);
    }
  }
  return PyTuple_Pack(2, to_python(outcome.output).ptr(), to_python(outcome.statistics).ptr());
  END_HANDLE_TH_ERRORS
}

// Takes the input, its layout and channel axis, the bias and `by_angle`. Returns the output, or
// None.
PyObject* mod_relu(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_INTERNAL_ASSERT(count == 5);
  Borrowed input, bias;
  ModReluPlan plan{0, 0, arguments[4] == Py_True};
  if (thread_is_watched() || under_function_mode() || !PyLong_CheckExact(arguments[2]) ||
      !read_input(arguments[0], input) || !read_tensor(arguments[3], bias) || bias[0]->dim() != 1 ||
      !read_layout(arguments[1], arguments[2], input, plan.layout, plan.channel_dim)) {
    Py_RETURN_NONE;
  }
  const binding::EntryPoints* const kernels = kernels_for(*input[0]);
  Owned output;
  const auto forward = [&] {
    RECORD_FUNCTION("complexnorm::mod_relu", c10::ArrayRef<const c10::IValue>());
    output = allocate_each_like(input);
    binding::ModReluCall call = plan.call(input, bias);
    call.output = described(borrow(output), Access::kWrite);
    without_gil_if_long(*input[0], [&] { kernels->mod_relu_forward(call); });
  };
  if (!kernels || !is_accepted(forward)) Py_RETURN_NONE;

  if (autograd_records() && (any_requires_grad(input) || any_requires_grad(bias))) {
    Owned operands{*bias[0]};
    for (const at::Tensor* x : input) operands.push_back(*x);
    const variable_list recorded = ModRelu::apply(at::TensorList(operands), plan, &output);
    output.assign(recorded.begin(), recorded.end());
  }
  return to_python(output).release().ptr();
  END_HANDLE_TH_ERRORS
}

}  // namespace
}  // namespace complexnorm::autograd

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m, py::mod_gil_not_used()) {
  using namespace complexnorm;
  // Not by pybind11, whose dispatch would add a tenth to a small call.
  const auto method = [](const char* name, auto function) {
    return PyMethodDef{name, PyCFunction(reinterpret_cast<void (*)()>(function)), METH_FASTCALL,
                       nullptr};
  };
  static PyMethodDef functions[] = {
      method("normalize", autograd::normalize), method("mod_relu", autograd::mod_relu), {}};
  if (PyModule_AddFunctions(m.ptr(), functions) != 0) throw py::error_already_set();

  m.def("use_python", [](py::function is_repeat, py::function under_mode, py::function backward,
                         py::function mod_relu_backward) {
    autograd::python = {is_repeat.release(), under_mode.release(), backward.release(),
                        mod_relu_backward.release()};
  });
  m.def("serve", [](std::optional<int64_t> card, const py::capsule& entry_points) {
    void* pointer = PyCapsule_GetPointer(entry_points.ptr(), binding::EntryPoints::kVersion);
    if (!pointer) throw py::error_already_set();
    autograd::kernels_at(card.value_or(-1)) = static_cast<const binding::EntryPoints*>(pointer);
  });
}
