// What the kernels can be asked to do, for any device. Each function checks all its arguments
// before it writes anything.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "binding/complex_tensor.h"
#include "binding/per_channel.h"
#include "binding/tensor.h"
#include "core/statistics.h"

namespace complexnorm::binding {

struct Packings {
  Packing weight = Packing::kNative, bias = Packing::kNative;
  Packing running_mean = Packing::kNative, running_cov = Packing::kNative;
};

// What a backward shares with its forward.
struct Settings {
  Layout layout;
  int64_t set_channels;
  bool batch_statistics;
  Statistic statistic;
  int64_t correction;
  double eps;
  std::optional<double> negative_slope;
  Packings packings;
};

struct Learned {
  Tensors weight, bias, slope;
};

// How a batch enters the running statistics. With neither momentum, they are the cumulative mean.
struct Update {
  std::optional<double> momentum;
  Tensors momentum_tensor;
  Tensors counters;  // of batches: none, one, or one for each part
  int64_t correction;
  double eps;
};

struct ForwardCall {
  Settings settings;
  Tensors input;
  Learned parameters;
  Tensors running_mean, running_cov;
  std::optional<Update> update;
  Tensors gathered;  // every rank's moments, which then replace the input's

  Tensors output;      // it may be the input
  Tensors statistics;  // optional, unless the update is cumulative
};

// Every output is optional.
struct BackwardCall {
  Settings settings;
  Tensors grad_output;
  Tensors saved;  // the forward's input or output, if the gradients depend on the samples
  bool saved_is_output = false;
  Tensors statistics;
  Learned parameters;
  Tensors all_sums;  // the total of every rank's `own_sums`, for the input's gradient

  Tensors grad_input;
  Learned gradients;  // the slope's has a value for each channel, even if they share a slope
  Tensors own_sums;
};

struct UpdateCall {
  Tensors statistics;
  Tensors running_mean, running_cov;
  Packings packings;
  Update update;
};

// Whether backward could work from an output of this dtype.
struct InvertibilityCall {
  int64_t channels;
  DType dtype;
  Settings settings;
  Learned parameters;
  Tensors running_mean, running_cov;
  Tensors moments;  // of the input, if the weight needs a gradient
  Tensor flag;      // out
};

// `bias` has one value, or one for each channel. Backward's results are optional.
struct ModReluCall {
  Layout layout;
  bool by_angle;
  Tensors input, bias;
  Tensors output;
  Tensors grad_output, grad_input, grad_bias;
};

// The sizes of the float64 tensor `statistics`, which has a row for each set.
std::array<int64_t, 2> statistics_shape(const Tensors& input, const Settings& settings);

void forward(const ForwardCall& call);
void backward(const BackwardCall& call);
void update_running_statistics(const UpdateCall& call);
void test_invertibility(const InvertibilityCall& call);
void mod_relu_forward(const ModReluCall& call);
void mod_relu_backward(const ModReluCall& call);

// The first phase of a synchronised forward.
void reduce_moments(const Tensors& input, Layout layout, const Tensors& moments);

}  // namespace complexnorm::binding
