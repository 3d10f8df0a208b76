#include "binding/mod_relu.h"

#include <algorithm>
#include <initializer_list>
#include <utility>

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

ChannelArray per_channel(const char* name, const StableTensor& tensor, const ComplexTensor& x,
                         Access access) {
  if (!x.re) reject(x.name, "not be empty", describe(x.tensors[0].sizes));
  const PerChannel state(tensor.numel() == 1 ? 1 : x.channels.size, x.device);
  return state.scalars(name, description_of(tensor, access), access);
}

}  // namespace

List mod_relu(const List& input, const StableTensor& bias, int64_t layout, int64_t channel_dim,
              bool by_angle) {
  const ComplexTensor x("input", described(input), {layout, channel_dim}, Access::kRead);
  const ChannelArray biases = per_channel("bias", bias, x, Access::kRead);
  const List output = allocate_each_like(input);
  const ComplexTensor y("output", described(output, Access::kWrite), x.layout, Access::kWrite, &x);

  const Traversal traversal({&y, &x});
  ModReluForwardJob job{traversal.geometry(), traversal.view(1), traversal.view(0), biases,
                        by_angle};
  if (bias.numel() == 1) join_channels(job.geometry, {&job.input, &job.output});
  launch(job, x.device);
  traversal.write_back();
  return output;
}

List mod_relu_backward(const List& grad_output, const List& input, const StableTensor& bias,
                       int64_t layout, int64_t channel_dim, bool by_angle, bool needs_input,
                       bool needs_bias) {
  const ComplexTensor x("input", described(input), {layout, channel_dim}, Access::kRead);
  const ComplexTensor g("grad_output", described(grad_output), x.layout, Access::kRead, &x);
  ModReluBackwardJob job;
  job.by_angle = by_angle;
  job.bias = per_channel("bias", bias, x, Access::kRead);
  List results;
  std::optional<ComplexTensor> dx;
  if (needs_input) {
    results = allocate_each_like(input);
    dx.emplace("grad_input", described(results, Access::kWrite), x.layout, Access::kWrite, &x);
  }
  if (needs_bias) {
    results.push_back(allocate_like(bias));
    job.grad_bias = per_channel("grad_bias", results.back(), x, Access::kWrite);
  }

  const Traversal traversal({dx ? &*dx : nullptr, &x, &g});
  job.geometry = traversal.geometry();
  job.grad_input = traversal.view(0);
  job.input = traversal.view(1);
  job.grad_output = traversal.view(2);
  if (bias.numel() == 1)
    join_channels(job.geometry, {&job.grad_input, &job.input, &job.grad_output});
  launch(job, x.device);
  traversal.write_back();
  return results;
}

}  // namespace complexnorm::binding
