// The two ops of schemas.cpp, which C++ programs and exported programs call.
#include "binding/public_ops.h"

#include <tuple>

#include "binding/operands.h"

namespace complexnorm::binding {
namespace {

List list_of(const Maybe& tensor) { return tensor ? List{*tensor} : List{}; }
Maybe first_of(const List& list) { return list.empty() ? Maybe{} : list[0]; }

Settings settings_of(Layout layout, bool batch_statistics, bool whiten, int64_t correction,
                     double eps, std::optional<double> negative_slope) {
  const Statistic statistic = whiten ? Statistic::kWhiten : Statistic::kSplit;
  return {layout, /*set_channels=*/1, batch_statistics, statistic, correction,
          eps,    negative_slope,     Packings{}};
}

std::tuple<List, StableTensor> batch_norm(const List& input, const Maybe& weight, const Maybe& bias,
                                          const Maybe& slope, std::optional<double> negative_slope,
                                          const Maybe& running_mean, const Maybe& running_cov,
                                          double eps, bool whiten, int64_t correction,
                                          int64_t layout, int64_t channel_dim) {
  const bool batch_statistics = !running_mean && !running_cov;
  const Settings settings =
      settings_of({layout, channel_dim}, batch_statistics, whiten, correction, eps, negative_slope);
  const Operands operands{input,          list_of(weight),       list_of(bias),
                          list_of(slope), list_of(running_mean), list_of(running_cov),
                          settings};
  const List output = allocate_each_like(input);
  return {output, forward_with_statistics(operands.forward_call(output))};
}

std::tuple<List, Maybe, Maybe, Maybe> batch_norm_backward(
    const List& grad_output, const List& input, const StableTensor& statistics, const Maybe& weight,
    const Maybe& bias, const Maybe& slope, std::optional<double> negative_slope,
    const std::vector<bool>& output_mask, bool batch_statistics, bool whiten, int64_t correction,
    int64_t layout, int64_t channel_dim) {
  if (output_mask.size() != 4) {
    reject("output_mask", "have 4 entries", std::to_string(output_mask.size()));
  }
  const Settings settings = settings_of({layout, channel_dim}, batch_statistics, whiten, correction,
                                        /*eps=*/0, negative_slope);
  const Operands operands{input, list_of(weight), list_of(bias), list_of(slope), {}, {}, settings};
  Gradients gradients = allocate_gradients(operands, grad_output, output_mask);
  if (!gradients.slope.empty()) {  // this op gives it for each channel, even for a shared slope
    const ComplexTensor g("grad_output", described(grad_output), settings.layout, Access::kRead);
    gradients.slope = {
        allocate({&g.channels.size, 1}, torch::headeronly::ScalarType::Double, g.device)};
  }
  backward(backward_call(operands, statistics, grad_output, gradients));
  return {gradients.input, first_of(gradients.weight), first_of(gradients.bias),
          first_of(gradients.slope)};
}

}  // namespace

void implement_public_ops(torch::stable::detail::StableLibrary& library) {
  library.impl("batch_norm", TORCH_BOX(&batch_norm));
  library.impl("batch_norm_backward", TORCH_BOX(&batch_norm_backward));
}

}  // namespace complexnorm::binding
