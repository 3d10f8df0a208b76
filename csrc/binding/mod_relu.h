// The kernels of the two ops that python/complexnorm/_dispatch/mod_relu.py declares.
#pragma once

#include "binding/operands.h"

namespace complexnorm::binding {

// `bias` has one value, or one for each channel.
List mod_relu(const List& input, const StableTensor& bias, int64_t layout, int64_t channel_dim,
              bool by_angle);

// Returns the gradients that are needed, the input's first.
List mod_relu_backward(const List& grad_output, const List& input, const StableTensor& bias,
                       int64_t layout, int64_t channel_dim, bool by_angle, bool needs_input,
                       bool needs_bias);

}  // namespace complexnorm::binding
