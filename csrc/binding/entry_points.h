// What each binary hands to the fast path, in a Python capsule.
#pragma once

#include "binding/calls.h"

namespace complexnorm::binding {

struct EntryPoints {
  // The capsule's name. Count it up whenever a struct of calls.h or tensor.h changes.
  static constexpr const char* kVersion = "complexnorm.entry_points.2";

  decltype(&binding::statistics_shape) statistics_shape;
  decltype(&binding::forward) forward;
  decltype(&binding::backward) backward;
  decltype(&binding::reduce_moments) reduce_moments;
  decltype(&binding::test_invertibility) test_invertibility;
  decltype(&binding::mod_relu_forward) mod_relu_forward;
  decltype(&binding::mod_relu_backward) mod_relu_backward;
};

}  // namespace complexnorm::binding
