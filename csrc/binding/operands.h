// What the public and the private ops share: they describe their tensors and allocate the results.
#pragma once

#include <optional>
#include <vector>

#include "binding/calls.h"
#include "binding/stable_tensor.h"

namespace complexnorm::binding {

using List = std::vector<StableTensor>;
using Maybe = std::optional<StableTensor>;

Tensors described(const Maybe& tensor, Access access = Access::kRead);
Tensors described(const List& list, Access access = Access::kRead);
List allocate_each_like(const List& models);

// A float64 tensor with a Record for each channel of `samples`.
template <class Record>
StableTensor allocate_records(const char* name, const List& samples, Layout layout) {
  const ComplexTensor x(name, described(samples), layout, Access::kRead);
  const int64_t sizes[] = {x.channels.size, sizeof(Record) / sizeof(double)};
  return allocate({sizes, 2}, torch::headeronly::ScalarType::Double, x.device);
}

// An argument that is absent is an empty list.
struct Operands {
  List input, weight, bias, slope, running_mean, running_cov;
  Settings settings;

  Learned parameters() const;
  ForwardCall forward_call(const List& output) const;
};

struct Gradients {
  List input, weight, bias, slope;
};

// Runs the call, and returns the statistics that it leaves.
StableTensor forward_with_statistics(ForwardCall call);

// `needs` starts with a flag for each member of the result.
Gradients allocate_gradients(const Operands& operands, const List& grad_output,
                             const std::vector<bool>& needs);

// The operands' input is what the forward has saved.
BackwardCall backward_call(const Operands& operands, const StableTensor& statistics,
                           const List& grad_output, const Gradients& gradients);

}  // namespace complexnorm::binding
