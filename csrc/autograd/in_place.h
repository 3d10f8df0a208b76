// Tells which calls in place the fast path serves. python/complexnorm/_dispatch/inplace.py takes
// the rest: it words the errors, and keeps a copy of the input where backward needs one.
#pragma once

#include <ATen/SavedTensorHooks.h>

#include "autograd/reading.h"
#include "core/moments.h"

namespace complexnorm::autograd {

// Autograd would refuse a leaf only after the write. A C++ node that saves a view which it has
// overwritten forms a cycle with it, and is never freed.
inline bool may_be_recorded(const at::Tensor& x) {
  return !x.is_view() && !(x.is_leaf() && x.requires_grad());
}

inline bool may_overwrite(const Call& call, bool records) {
  const Borrowed& input = call.operands[kInput];
  const bool is_pair = input.size() == 2;
  if (call.plan.slope() == 0.0 || (is_pair && input[0]->is_alias_of(*input[1]))) return false;
  // The test of invertibility waits for a GPU. Hooks hide a later write from autograd.
  if (records && (!input[0]->is_cpu() || at::SavedTensorDefaultHooks::get_hooks(true)))
    return false;
  return std::all_of(input.begin(), input.end(), [&](const at::Tensor* x) {
    return x->is_non_overlapping_and_dense() &&
           (!x->is_inference() || c10::InferenceMode::is_enabled()) &&
           (!records || may_be_recorded(*x));
  });
}

// Tells whether backward can recover the whitened samples from the output. If that takes the
// input's moments, it leaves them in `moments`.
inline bool can_work_from_output(const Call& call, const binding::ForwardCall& forward,
                                 const binding::EntryPoints& kernels, at::Tensor& moments) {
  const int64_t channels = kernels.statistics_shape(forward.input, forward.settings)[0];
  const at::Tensor flag = allocate({}, {}, at::kBool, at::kCPU);
  binding::InvertibilityCall test{channels,
                                  forward.input[0].type.dtype,
                                  forward.settings,
                                  forward.parameters,
                                  forward.running_mean,
                                  forward.running_cov,
                                  {},
                                  description_of(flag, Access::kWrite)};
  if (any_requires_grad(call.operands[kWeight])) {
    constexpr int64_t kWidth = sizeof(Moments) / sizeof(double);
    moments = allocate({channels, kWidth}, {kWidth, 1}, at::kDouble, at::kCPU);
    test.moments = described(&moments, Access::kWrite);
    kernels.reduce_moments(forward.input, forward.settings.layout, test.moments);
  }
  kernels.test_invertibility(test);
  return *flag.const_data_ptr<bool>();
}

}  // namespace complexnorm::autograd
