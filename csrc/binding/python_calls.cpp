// The way in from Python, without torch's dispatcher. The fields of Python's call objects are read
// by name, so their order means nothing.
#include "binding/python_calls.h"

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include "binding/calls.h"
#include "binding/dlpack.h"

namespace py = pybind11;

namespace complexnorm::binding {
namespace {

// Made once and never freed. Python looks an interned name up several times faster than a C string.
struct Name {
  Name(const char* text) : text(text), object(PyUnicode_InternFromString(text)) {}

  const char* text;
  PyObject* object;
};

struct Names {
  Name settings = "settings", layout = "layout", channel_dim = "channel_dim",
       batch_statistics = "batch_statistics", statistic = "statistic", pooling = "pooling",
       set_channels = "set_channels", correction = "correction", eps = "eps",
       negative_slope = "negative_slope", packings = "packings", input = "input", weight = "weight",
       bias = "bias", slope = "slope", running_mean = "running_mean", running_cov = "running_cov",
       update = "update", momentum = "momentum", momentum_tensor = "momentum_tensor",
       counters = "counters", statistics = "statistics", grad_output = "grad_output",
       saved = "saved", saved_is_output = "saved_is_output", is_conj = "is_conj", is_neg = "is_neg";
};

py::object checked(PyObject* new_reference) {
  if (!new_reference) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(new_reference);
}

py::object field(py::handle object, const Name& name) {
  return checked(PyObject_GetAttr(object.ptr(), name.object));
}

std::optional<double> number_in(py::handle object, const Name& name) {
  const py::object value = field(object, name);
  return value.is_none() ? std::nullopt : std::optional(value.cast<double>());
}

// Turns Python's objects into the structs of calls.h. The objects must outlive the results.
class Reader {
 public:
  explicit Reader(py::handle torch)
      : tensor_type_(py::object(torch.attr("Tensor")).release()),
        parameter_type_(py::object(torch.attr("nn").attr("Parameter")).release()),
        dlpack_(tensor_type_.attr("__dlpack_c_exchange_api__").ptr()) {}

  // Whether the tuple's tensors hold their values in memory that the kernels can use, and no
  // subclass expects to see what is done with them.
  bool are_plain(py::handle tuple) const {
    std::optional<Tensor> previous;
    for (const py::handle object : py::reinterpret_borrow<py::tuple>(tuple)) {
      const py::handle type = py::type::handle_of(object);
      if (!type.is(tensor_type_) && !type.is(parameter_type_)) return false;
      const std::optional<Tensor> tensor = dlpack_.read(object.ptr());
      if (!tensor) PyErr_Clear();
      if (!tensor || tensor->device.type == Device::kOther ||
          (!tensor->data && tensor->numel() > 0) || holds(object, names_.is_neg) ||
          (tensor->type.kind == ElementType::kComplex && holds(object, names_.is_conj))) {
        return false;
      }
      // The entries of a matrix that lies in separate tensors share a dtype and a stride.
      if (previous && tensor->sizes.size() == 1 &&
          !(previous->type == tensor->type && previous->strides.equals(tensor->strides))) {
        return false;
      }
      previous = tensor;
    }
    return true;
  }

  // From None, a tensor, or a tuple of tensors.
  Tensors tensors(const char* name, py::handle object) const {
    Tensors result;
    if (PyTuple_Check(object.ptr())) {
      for (const py::handle item : py::reinterpret_borrow<py::tuple>(object)) {
        result.push_back(name, tensor(item));
      }
    } else if (!object.is_none()) {
      result.push_back(name, tensor(object));
    }
    return result;
  }

  Tensor tensor(py::handle object) const {
    if (const std::optional<Tensor> result = dlpack_.read(object.ptr())) return *result;
    throw py::error_already_set();
  }

  Tensors tensors_in(py::handle object, const Name& name) const {
    return tensors(name.text, field(object, name));
  }

  Packings packings(py::handle object) const {
    if (object.is_none()) return {};
    const auto packing = [&](const Name& name) { return Packing(field(object, name).cast<int>()); };
    return {packing(names_.weight), packing(names_.bias), packing(names_.running_mean),
            packing(names_.running_cov)};
  }

  Settings settings(py::handle call) const {
    const py::object settings = field(call, names_.settings);
    return {{field(settings, names_.layout).cast<int64_t>(),
             field(settings, names_.channel_dim).cast<int64_t>(),
             Pooling(field(settings, names_.pooling).cast<int>())},
            field(settings, names_.set_channels).cast<int64_t>(),
            field(settings, names_.batch_statistics).cast<bool>(),
            Statistic(field(settings, names_.statistic).cast<int>()),
            field(settings, names_.correction).cast<int64_t>(),
            field(settings, names_.eps).cast<double>(),
            number_in(settings, names_.negative_slope),
            packings(field(call, names_.packings))};
  }

  Learned learned(py::handle object) const {
    return {tensors_in(object, names_.weight), tensors_in(object, names_.bias),
            tensors_in(object, names_.slope)};
  }

  Update update(py::handle object) const {
    return {number_in(object, names_.momentum), tensors_in(object, names_.momentum_tensor),
            tensors_in(object, names_.counters), field(object, names_.correction).cast<int64_t>(),
            field(object, names_.eps).cast<double>()};
  }

  ForwardCall forward_call(py::handle call) const {
    const py::object rule = field(call, names_.update);
    return {settings(call),
            tensors_in(call, names_.input),
            learned(call),
            tensors_in(call, names_.running_mean),
            tensors_in(call, names_.running_cov),
            rule.is_none() ? std::nullopt : std::optional(update(rule)),
            /*gathered=*/{},
            /*output=*/{},
            tensors_in(call, names_.statistics)};
  }

  BackwardCall backward_call(py::handle call, py::handle gradients) const {
    return {settings(call),
            tensors_in(call, names_.grad_output),
            tensors_in(call, names_.saved),
            field(call, names_.saved_is_output).cast<bool>(),
            tensors_in(call, names_.statistics),
            learned(call),
            /*all_sums=*/{},
            tensors_in(gradients, names_.input),
            learned(gradients),
            /*own_sums=*/{}};
  }

  UpdateCall update_call(py::handle call) const {
    return {tensors_in(call, names_.statistics), tensors_in(call, names_.running_mean),
            tensors_in(call, names_.running_cov), packings(field(call, names_.packings)),
            update(field(call, names_.update))};
  }

 private:
  static bool holds(py::handle object, const Name& method) {
    return checked(PyObject_CallMethodNoArgs(object.ptr(), method.object)).ptr() == Py_True;
  }

  const Names names_;
  const py::handle tensor_type_, parameter_type_;
  const DLPackReader dlpack_;
};

// While it lives, other Python threads may run, and torch's profiler sees an entry of this name.
class KernelScope {
 public:
  explicit KernelScope(const char* name) {
    aoti_record_function_start(name, nullptr, nullptr, 0, &record_);
  }
  KernelScope(const KernelScope&) = delete;
  KernelScope& operator=(const KernelScope&) = delete;
  ~KernelScope() { aoti_record_function_end(record_); }

 private:
  const py::gil_scoped_release released_;
  AtenRecordFunctionHandle record_ = nullptr;
};

}  // namespace

void define_calls(py::module_& module) {
  static const Reader read(py::module_::import("torch"));

  module.def("are_plain", [](const py::args& tuples) {
    for (const py::handle tuple : tuples) {
      if (!PyTuple_Check(tuple.ptr()) || !read.are_plain(tuple)) return false;
    }
    return true;
  });

  module.def("forward", [](py::handle object, py::handle output, py::handle gathered) {
    ForwardCall call = read.forward_call(object);
    call.output = read.tensors("output", output);
    call.gathered = read.tensors("gathered", gathered);
    const KernelScope scope("complexnorm::forward");
    forward(call);
  });

  module.def("replay", [](py::handle object, py::handle output) {
    ForwardCall call = read.forward_call(object);
    call.output = read.tensors("output", output);
    call.replays = true;
    const KernelScope scope("complexnorm::replay");
    forward(call);
  });

  module.def("backward",
             [](py::handle object, py::handle gradients, py::handle own_sums, py::handle all_sums) {
               BackwardCall call = read.backward_call(object, gradients);
               call.own_sums = read.tensors("own_sums", own_sums);
               call.all_sums = read.tensors("all_sums", all_sums);
               const KernelScope scope("complexnorm::backward");
               backward(call);
             });

  module.def("update_running_statistics", [](py::handle object) {
    const UpdateCall call = read.update_call(object);
    const KernelScope scope("complexnorm::update_running_statistics");
    update_running_statistics(call);
  });

  module.def("reduce_moments", [](py::handle object, py::handle moments) {
    const ForwardCall call = read.forward_call(object);
    const Tensors result = read.tensors("moments", moments);
    const KernelScope scope("complexnorm::reduce_moments");
    reduce_moments(call.input, call.settings.layout, result);
  });

  module.def("test_invertibility", [](py::handle object, py::handle flag) {
    const ForwardCall call = read.forward_call(object);
    const Tensor result = read.tensor(flag);
    const KernelScope scope("complexnorm::test_invertibility");
    test_invertibility(call, result);
  });
}

}  // namespace complexnorm::binding
