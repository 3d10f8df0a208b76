// The two calls of modReLU that calls.h declares.
#include <algorithm>
#include <initializer_list>
#include <utility>

#include "binding/calls.h"
#include "binding/device.h"
#include "binding/traversal.h"

namespace complexnorm::binding {
namespace {

// With one bias for all, the channels mean nothing, and longer planes are faster.
void join_channels(Geometry& geometry, std::initializer_list<View*> views) {
  const int64_t plane = geometry.inner * geometry.step();
  const auto is_apart = [&](const View* view) { return *view && view->channel_stride != plane; };
  if (std::any_of(views.begin(), views.end(), is_apart)) {
    geometry.batches = geometry.channels;
    geometry.dense_rows = false;
  } else {
    geometry.inner *= geometry.channels;
    if (geometry.dense_rows) geometry.inner *= std::exchange(geometry.outer, 1);
  }
  geometry.channels = 1;
  for (View* view : views) {
    view->batch_stride = std::exchange(view->channel_stride, geometry.inner * geometry.step());
    if (geometry.dense_rows) view->outer_stride = view->channel_stride;
  }
}

ChannelArray per_channel(const char* name, const Tensors& values, const ComplexTensor& x,
                         Access access) {
  if (!x.re) reject(x.name, "not be empty", describe(x.tensors[0].sizes));
  const bool is_shared = !values.empty() && values[0].numel() == 1;
  return PerChannel(is_shared ? 1 : x.channels.size, x.device).scalars(name, values, access);
}

}  // namespace

void mod_relu_forward(const ModReluCall& call) {
  const ComplexTensor x("input", call.input, call.layout, Access::kRead);
  const ComplexTensor y("output", call.output, x.layout, Access::kWrite, &x);
  const ChannelArray bias = per_channel("bias", call.bias, x, Access::kRead);

  const Traversal traversal({&y, &x});
  ModReluForwardJob job{traversal.geometry(), traversal.view(1), traversal.view(0), bias,
                        call.by_angle};
  if (call.bias[0].numel() == 1) join_channels(job.geometry, {&job.input, &job.output});
  launch(job, x.device);
  traversal.write_back();
}

void mod_relu_backward(const ModReluCall& call) {
  const ComplexTensor x("input", call.input, call.layout, Access::kRead);
  const ComplexTensor g("grad_output", call.grad_output, x.layout, Access::kRead, &x);
  std::optional<ComplexTensor> dx;
  if (!call.grad_input.empty())
    dx.emplace("grad_input", call.grad_input, x.layout, Access::kWrite, &x);
  ModReluBackwardJob job;
  job.by_angle = call.by_angle;
  job.bias = per_channel("bias", call.bias, x, Access::kRead);
  job.grad_bias = per_channel("grad_bias", call.grad_bias, x, Access::kWrite);

  const Traversal traversal({dx ? &*dx : nullptr, &x, &g});
  job.geometry = traversal.geometry();
  job.grad_input = traversal.view(0);
  job.input = traversal.view(1);
  job.grad_output = traversal.view(2);
  if (call.bias[0].numel() == 1) {
    join_channels(job.geometry, {&job.grad_input, &job.input, &job.grad_output});
  }
  launch(job, x.device);
  traversal.write_back();
}

}  // namespace complexnorm::binding
