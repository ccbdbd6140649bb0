// BatchNorm's autograd function.
#pragma once

#include "ops/batch_norm/transform.h"

namespace dnnl_norm {

// Everything about a call that is not differentiated.
struct Settings {
  const OptionalTensor &running_mean, &running_var;
  bool training;
  double momentum, eps;
  Activation activation;
  double slope;
  bool inplace = false;             // Permits overwriting the input.
  const Tensor* counter = nullptr;  // To advance, with the running statistics.
  bool cumulative = false;          // The counter gives the momentum.
  bool exact_hooks = false;         // The saved-tensor hooks give back the values that they get.
};

struct ForwardResults {
  Tensor output, stats, workspace;
};

// Runs forward, and records it if autograd follows any of the tensors. The stats and the workspace
// are empty unless it does, or `for_backward` is set.
ForwardResults differentiable_forward(const Tensor& input, const OptionalTensor& weight,
                                      const OptionalTensor& bias, const OptionalTensor& residual,
                                      Settings settings, bool for_backward);

}  // namespace dnnl_norm
