#include "binding/operands.h"

namespace complexnorm::binding {

Tensors described(const Maybe& tensor, Access access) {
  return tensor ? description_of(*tensor, access) : Tensors{};
}

Tensors described(const List& list, Access access) {
  Tensors tensors;
  for (const StableTensor& tensor : list) tensors.push_back(description_of(tensor, access));
  return tensors;
}

List allocate_each_like(const List& models) {
  List fresh;
  for (const StableTensor& model : models) fresh.push_back(allocate_like(model));
  return fresh;
}

Learned Operands::parameters() const {
  return {described(weight), described(bias), described(slope)};
}

ForwardCall Operands::forward_call(const List& output) const {
  ForwardCall call;
  call.settings = settings;
  // The output comes first: if it is a lazily cloned input, asking to write gives it new memory.
  call.output = described(output, Access::kWrite);
  call.input = described(input);
  call.parameters = parameters();
  call.running_mean = described(running_mean);
  call.running_cov = described(running_cov);
  return call;
}

StableTensor forward_with_statistics(ForwardCall call) {
  const auto sizes = statistics_shape(call.input, call.settings);
  const StableTensor statistics = allocate(
      {sizes.data(), sizes.size()}, torch::headeronly::ScalarType::Double, call.input[0].device);
  call.statistics = description_of(statistics, Access::kWrite);
  forward(call);
  return statistics;
}

Gradients allocate_gradients(const Operands& operands, const List& grad_output,
                             const std::vector<bool>& needs) {
  const auto like = [&](size_t index, const char* name, const List& models) {
    if (!needs[index]) return List{};
    if (models.empty()) reject(name, "be given, as its gradient is wanted", "None");
    return allocate_each_like(models);
  };
  return {like(0, "grad_output", operands.input.empty() ? grad_output : operands.input),
          like(1, "weight", operands.weight), like(2, "bias", operands.bias),
          like(3, "slope", operands.slope)};
}

BackwardCall backward_call(const Operands& operands, const StableTensor& statistics,
                           const List& grad_output, const Gradients& gradients) {
  BackwardCall call;
  call.settings = operands.settings;
  call.grad_output = described(grad_output);
  call.saved = described(operands.input);
  call.statistics = description_of(statistics, Access::kRead);
  call.parameters = operands.parameters();
  call.grad_input = described(gradients.input, Access::kWrite);
  call.gradients = {described(gradients.weight, Access::kWrite),
                    described(gradients.bias, Access::kWrite),
                    described(gradients.slope, Access::kWrite)};
  return call;
}

}  // namespace complexnorm::binding
