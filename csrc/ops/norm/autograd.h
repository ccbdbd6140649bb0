// The norms' autograd node.
#pragma once

#include "ops/norm/operators.h"

namespace dnnl_norm {

// What a call has beside its input and its Transform.
struct Settings {
  const OptionalTensor &running_mean, &running_var;
  bool training;
  double momentum;
  bool inplace = false;         // Permits overwriting the input.
  OptionalTensor counter = {};  // To advance, with the running statistics.
  bool cumulative = false;      // The counter gives the momentum.
  bool exact_hooks = false;     // The saved-tensor hooks give back the values that they get.
};

// Runs forward, and records it if autograd follows any of the tensors. There are stats and a
// workspace only if it does, or `for_backward` is set.
ForwardResults differentiable_forward(const Transform& transform, const Tensor& input,
                                      Settings settings, bool for_backward);

}  // namespace dnnl_norm
