// The node that modReLU leaves in autograd's graph.
#pragma once

#include "autograd/function.h"

namespace complexnorm::autograd {

struct ModReluPlan {
  int64_t layout, channel_dim, by_angle;

  binding::ModReluCall call(const Borrowed& input, const Borrowed& bias) const {
    return {
        {layout, channel_dim}, bool(by_angle), described(input), described(bias), {}, {}, {}, {}};
  }
};

struct ModRelu : torch::autograd::Function<ModRelu> {
  static constexpr bool is_traceable = true;  // by compiled autograd

  // The operands are the bias, and then the input's tensors.
  static variable_list forward(AutogradContext* ctx, at::TensorList operands,
                               const ModReluPlan& plan, const Owned* output) {
    ctx->save_for_backward(operands.vec());
    ctx->saved_data["plan"] = to_text(plan);
    return {output->begin(), output->end()};
  }

  static variable_list backward(AutogradContext* ctx, variable_list grad_output) {
    const variable_list saved = ctx->get_saved_variables();
    const auto plan = from_text<ModReluPlan>(ctx->saved_data["plan"].toStringRef());
    std::vector<bool> needs(saved.size());
    for (size_t i = 0; i < needs.size(); ++i) needs[i] = ctx->needs_input_grad(i);

    variable_list gradients(saved.size());
    const auto by_kernels = [&] {
      RECORD_FUNCTION("complexnorm::mod_relu_backward", c10::ArrayRef<const c10::IValue>());
      const Borrowed bias = &saved[0], input = borrow(at::TensorList(saved).slice(1));
      const Owned grad_bias = needs[0] ? allocate_each_like(bias) : Owned{};
      const Owned grad_input = needs[1] || needs.back() ? allocate_each_like(input) : Owned{};
      binding::ModReluCall call = plan.call(input, bias);
      call.grad_output = described(borrow(grad_output));
      call.grad_input = described(borrow(grad_input), Access::kWrite);
      call.grad_bias = described(borrow(grad_bias), Access::kWrite);
      kernels_for(saved[0])->mod_relu_backward(call);
      std::copy(grad_bias.begin(), grad_bias.end(), gradients.begin());
      std::copy(grad_input.begin(), grad_input.end(), gradients.begin() + 1);
    };
    if (!(suits_backward_kernels(saved, grad_output) && is_accepted(by_kernels))) {
      variable_list needed = call_in_backward(python.mod_relu_backward, saved, grad_output, needs,
                                              plan.layout, plan.channel_dim, bool(plan.by_angle));
      for (size_t i = 0, next = 0; i < needs.size(); ++i) {
        if (needs[i]) gradients[i] = std::move(needed.at(next++));
      }
    }
    gradients.resize(saved.size() + 2);  // for `plan` and `output`
    return gradients;
  }
};

}  // namespace complexnorm::autograd
