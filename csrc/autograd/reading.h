// Reads a call from the named tuples of python/complexnorm/_core/call.py, field by field.
#pragma once

#include <torch/csrc/autograd/python_variable.h>

#include "autograd/function.h"

namespace complexnorm::autograd {

struct Call {
  Plan plan{};
  ByRole<Borrowed> operands;
  Borrowed running_mean, running_cov, counters;
  std::optional<binding::Update> update;  // without its counters
};

template <size_t kCount>
std::array<py::handle, kCount> fields(py::handle tuple) {
  if (!PyTuple_Check(tuple.ptr()) || PyTuple_GET_SIZE(tuple.ptr()) != kCount)
    throw py::cast_error();
  std::array<py::handle, kCount> result;
  for (size_t i = 0; i < kCount; ++i) result[i] = PyTuple_GET_ITEM(tuple.ptr(), i);
  return result;
}

// pybind11's casts take several times as long as these.
inline int64_t integer(py::handle object) {
  const int64_t value = PyLong_AsLongLong(object.ptr());
  if (value != -1 || !PyErr_Occurred()) return value;
  PyErr_Clear();
  throw py::cast_error();
}

inline double number(py::handle object) {
  return PyFloat_Check(object.ptr()) ? PyFloat_AS_DOUBLE(object.ptr()) : object.cast<double>();
}

inline bool holds(py::handle tuple, int64_t value) {
  const auto items = py::reinterpret_borrow<py::tuple>(tuple);
  return std::any_of(items.begin(), items.end(), [&](auto item) { return integer(item) == value; });
}

// Each function below returns false for what the fast path does not serve.

inline bool read_tensor(py::handle object, Borrowed& group) {
  if (!THPVariable_CheckExact(object.ptr()) || group.size() == 3) return false;
  const at::Tensor& tensor = THPVariable_Unpack(object.ptr());
  group.push_back(&tensor);
  return is_ordinary(tensor);
}

inline bool read_tensors(py::handle tuple, Borrowed& group) {
  if (!PyTuple_Check(tuple.ptr())) return false;
  for (const py::handle object : py::reinterpret_borrow<py::tuple>(tuple)) {
    if (!read_tensor(object, group)) return false;
  }
  return true;
}

inline bool read_input(py::handle input, Borrowed& parts) {
  if (!PyTuple_Check(input.ptr())) return read_tensor(input, parts);
  return read_tensors(input, parts) && parts.size() == 2;
}

inline bool read_state(py::handle state, Call& call) {
  const auto [weight, bias, running_mean, running_cov, counters, slope] = fields<6>(state);
  return read_tensors(weight, call.operands[kWeight]) && read_tensors(bias, call.operands[kBias]) &&
         read_tensors(slope, call.operands[kSlope]) && read_tensors(counters, call.counters) &&
         read_tensors(running_mean, call.running_mean) && !any_requires_grad(call.running_mean) &&
         read_tensors(running_cov, call.running_cov) && !any_requires_grad(call.running_cov);
}

inline bool read_update(py::handle update, Call& call) {
  const auto [momentum, correction, eps] = fields<3>(update);
  call.update = {std::nullopt, {}, {}, integer(correction), number(eps)};
  if (momentum.is_none()) return true;
  if (!PyFloat_Check(momentum.ptr())) return false;
  const double share = call.update->momentum.emplace(number(momentum));
  return 0 <= share && share <= 1;
}

inline bool read_spec(py::handle spec, Call& call) {
  const auto [eps, statistic, pooling, set_channels, batch_statistics, update, process_group,
              inplace, packings, correction, centre, scale, negative_slope] = fields<13>(spec);
  if (!process_group.is_none() || !centre.cast<bool>() || !scale.cast<bool>()) {
    return false;
  }
  binding::Codes& codes = call.plan.codes;
  codes.statistic = integer(statistic);
  codes.pooling = integer(pooling);
  codes.set_channels = integer(set_channels);
  codes.batch_statistics = batch_statistics.cast<bool>();
  codes.correction = integer(correction);
  const auto each = fields<4>(packings);
  std::transform(each.begin(), each.end(), codes.packings.begin(), integer);
  call.plan.in_place = inplace.cast<bool>();
  call.plan.eps = number(eps);
  call.plan.has_negative_slope = !negative_slope.is_none();
  call.plan.negative_slope = negative_slope.is_none() ? 0 : number(negative_slope);
  return update.is_none() || read_update(update, call);
}

// Makes the layout the input's own, and the axis positive.
inline bool read_layout(py::handle layout, py::handle channel_dim, const Borrowed& parts,
                        int64_t& own_layout, int64_t& axis) {
  using binding::Layout;
  const at::Tensor& x = *parts[0];
  own_layout = x.is_complex() || parts.size() == 2 ? Layout::kComplexOrPair : integer(layout);
  const int64_t ndim = x.dim() - (own_layout == Layout::kLast), given = integer(channel_dim);
  if (ndim < 2 || given < -ndim || given >= ndim || x.numel() == 0) return false;
  axis = (given + ndim) % ndim;
  return true;
}

// This comes last, as it holds the input to the form.
inline bool read_form(py::handle form, Call& call) {
  using binding::Layout;
  const auto [layout, channel_dim, channels, ndims, row, keeps_strides] = fields<6>(form);
  const Borrowed& parts = call.operands[kInput];
  const at::Tensor& x = *parts[0];
  binding::Codes& codes = call.plan.codes;
  if (!read_layout(layout, channel_dim, parts, codes.layout, codes.channel_dim)) return false;

  const int64_t ndim = x.dim() - (codes.layout == Layout::kLast);
  const int64_t found = x.size(codes.channel_dim) / (codes.layout == Layout::kHalves ? 2 : 1);
  const int64_t values = x.numel() / (codes.layout == Layout::kComplexOrPair ? 1 : 2);
  const bool pools_batch = binding::Pooling(codes.pooling) == binding::Pooling::kBatch;
  if (pools_batch && codes.batch_statistics && values == found) return false;
  if (!channels.is_none() && integer(channels) != found) return false;
  if (!ndims.is_none() && !holds(ndims, ndim)) return false;
  return row.is_none() ||
         (PyTuple_Check(row.ptr()) && py::len(row) == 1 && integer(fields<1>(row)[0]) == found &&
          x.is_contiguous() && parts[parts.size() - 1]->is_contiguous());
}

}  // namespace complexnorm::autograd
