// The fast path: the common call from Python to the kernels and back, all in C++.
//
// torch's stable ABI has no autograd, so this is built for one exact torch. It holds no kernel and
// includes no CUDA header. Whatever it does not serve it hands back, before it has changed
// anything.
#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/autograd/graph_task.h>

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
  outcome.output = allocate_each_like(input);
  forward.output = described(borrow(outcome.output), Access::kWrite);
  // A small call on the CPU is over before another thread could have made use of the GIL.
  if (input[0]->is_cpu() && input[0]->numel() <= 8192) return kernels.forward(forward);
  const py::gil_scoped_release other_threads_may_run;
  kernels.forward(forward);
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

// Takes the input, a Form, a Spec and a State. Returns the output and the statistics, or None.
PyObject* normalize(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_INTERNAL_ASSERT(count == 4);
  Call call;
  if (thread_is_watched() || under_function_mode() || !read_call(arguments, call)) Py_RETURN_NONE;
  const binding::EntryPoints* const kernels = kernels_for(*call.operands[kInput][0]);
  const bool records = at::GradMode::is_enabled() && !c10::InferenceMode::is_enabled() &&
                       std::any_of(call.operands.begin(), call.operands.end(), any_requires_grad);
  if (records && std::any_of(call.operands.begin(), call.operands.end(), any_is_inference)) {
    Py_RETURN_NONE;  // saving it would raise, and only after the running statistics have moved
  }
  Outcome outcome{call.plan, {}, {}, records && backward_reads_samples(call)};
  if (!kernels || !is_accepted([&] { run(call, *kernels, records, outcome); })) Py_RETURN_NONE;

  if (records) {
    c10::SmallVector<at::Tensor, 8> operands;
    for (const Borrowed& each : call.operands) {
      for (const at::Tensor* tensor : each) operands.push_back(*tensor);
    }
    const variable_list output = Normalize::apply(at::TensorList(operands), outcome);
    outcome.output.assign(output.begin(), output.end());
  }
  py::object y = to_python(outcome.output[0]);
  if (outcome.output.size() == 2) y = py::make_tuple(y, to_python(outcome.output[1]));
  return PyTuple_Pack(2, y.ptr(), to_python(outcome.statistics).ptr());
  END_HANDLE_TH_ERRORS
}

}  // namespace
}  // namespace complexnorm::autograd

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m, py::mod_gil_not_used()) {
  using namespace complexnorm;
  // Not by pybind11, whose dispatch would add a tenth to a small call.
  static PyMethodDef functions[] = {
      {"normalize", PyCFunction(reinterpret_cast<void (*)()>(autograd::normalize)), METH_FASTCALL,
       nullptr},
      {}};
  if (PyModule_AddFunctions(m.ptr(), functions) != 0) throw py::error_already_set();

  m.def("use_python", [](py::function is_repeat, py::function under_mode, py::function backward) {
    autograd::python = {is_repeat.release(), under_mode.release(), backward.release()};
  });
  m.def("serve", [](std::optional<int64_t> card, const py::capsule& entry_points) {
    void* pointer = PyCapsule_GetPointer(entry_points.ptr(), binding::EntryPoints::kVersion);
    if (!pointer) throw py::error_already_set();
    autograd::kernels_at(card.value_or(-1)) = static_cast<const binding::EntryPoints*>(pointer);
  });
}
