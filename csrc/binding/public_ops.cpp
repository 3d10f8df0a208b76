// The two ops of schemas.cpp, which C++ programs and exported programs call.
#include "binding/public_ops.h"

#include <tuple>
#include <vector>

#include "binding/calls.h"
#include "binding/stable_tensor.h"
#include "core/statistics.h"

namespace complexnorm::binding {
namespace {

using torch::headeronly::ScalarType;
using List = std::vector<StableTensor>;
using Maybe = std::optional<StableTensor>;

Tensors described(const Maybe& tensor, Access access = Access::kRead) {
  return tensor ? description_of(*tensor, access) : Tensors{};
}

Tensors described(const char* name, const List& list, Access access = Access::kRead) {
  Tensors tensors;
  for (const StableTensor& tensor : list) tensors.push_back(name, description_of(tensor, access));
  return tensors;
}

Settings settings_of(Layout layout, bool batch_statistics, bool whiten, int64_t correction,
                     double eps, std::optional<double> negative_slope) {
  const Statistic statistic = whiten ? Statistic::kWhiten : Statistic::kSplit;
  return {layout, /*set_channels=*/1, batch_statistics, statistic, correction,
          eps,    negative_slope,     Packings{}};
}

List allocate_each_like(const List& models) {
  List fresh;
  for (const StableTensor& model : models) fresh.push_back(allocate_like(model));
  return fresh;
}

std::tuple<List, StableTensor> batch_norm(const List& input, const Maybe& weight, const Maybe& bias,
                                          const Maybe& slope, std::optional<double> negative_slope,
                                          const Maybe& running_mean, const Maybe& running_cov,
                                          double eps, bool whiten, int64_t correction,
                                          int64_t layout, int64_t channel_dim) {
  ForwardCall call;
  const bool batch_statistics = !running_mean && !running_cov;
  call.settings =
      settings_of({layout, channel_dim}, batch_statistics, whiten, correction, eps, negative_slope);
  call.input = described("input", input);
  call.parameters = {described(weight), described(bias), described(slope)};
  call.running_mean = described(running_mean);
  call.running_cov = described(running_cov);

  const ComplexTensor x("input", call.input, call.settings.layout, Access::kRead);
  const int64_t sizes[] = {x.channels.size, sizeof(Statistics) / sizeof(double)};
  const StableTensor statistics = allocate({sizes, 2}, ScalarType::Double, x.device);
  const List output = allocate_each_like(input);
  call.output = described("output", output, Access::kWrite);
  call.statistics = description_of(statistics, Access::kWrite);
  forward(call);
  return {output, statistics};
}

std::tuple<List, Maybe, Maybe, Maybe> batch_norm_backward(
    const List& grad_output, const List& input, const StableTensor& statistics, const Maybe& weight,
    const Maybe& bias, const Maybe& slope, std::optional<double> negative_slope,
    const std::vector<bool>& output_mask, bool batch_statistics, bool whiten, int64_t correction,
    int64_t layout, int64_t channel_dim) {
  if (output_mask.size() != 4) {
    reject("output_mask", "have 4 entries", std::to_string(output_mask.size()));
  }
  BackwardCall call;
  call.settings = settings_of({layout, channel_dim}, batch_statistics, whiten, correction,
                              /*eps=*/0, negative_slope);
  call.grad_output = described("grad_output", grad_output);
  call.saved = described("input", input);
  call.statistics = description_of(statistics, Access::kRead);
  call.parameters = {described(weight), described(bias), described(slope)};

  const ComplexTensor g("grad_output", call.grad_output, call.settings.layout, Access::kRead);
  const auto is_wanted = [&](size_t index, const char* name, const Maybe& parameter) {
    if (output_mask[index] && !parameter) {
      reject(name, "be given, as its gradient is wanted", "None");
    }
    return bool(output_mask[index]);
  };
  List grad_input;
  Maybe grad_weight, grad_bias, grad_slope;
  if (output_mask[0]) grad_input = allocate_each_like(input.empty() ? grad_output : input);
  if (is_wanted(1, "weight", weight)) grad_weight = allocate_like(*weight);
  if (is_wanted(2, "bias", bias)) grad_bias = allocate_like(*bias);
  if (is_wanted(3, "slope", slope)) {
    grad_slope = allocate({&g.channels.size, 1}, ScalarType::Double, g.device);
  }
  call.grad_input = described("grad_input", grad_input, Access::kWrite);
  call.gradients = {described(grad_weight, Access::kWrite), described(grad_bias, Access::kWrite),
                    described(grad_slope, Access::kWrite)};
  backward(call);
  return {grad_input, grad_weight, grad_bias, grad_slope};
}

}  // namespace

void implement_public_ops(torch::stable::detail::StableLibrary& library) {
  library.impl("batch_norm", TORCH_BOX(&batch_norm));
  library.impl("batch_norm_backward", TORCH_BOX(&batch_norm_backward));
}

}  // namespace complexnorm::binding
