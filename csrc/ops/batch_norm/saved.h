// What forward left for backward, and the gradients that follow from it.
#pragma once

#include "ops/batch_norm/operators.h"

namespace dnnl_norm {

// Gradients are in the order input, weight, bias, residual.
using Gradients = std::vector<Tensor>;
using Wanted = std::array<bool, 4>;

struct Saved {
  const Tensor &input, &weight, &bias, &residual, &stats, &workspace;
  double eps, slope;
  Activation activation;
  bool frozen;
  std::vector<int64_t> strides;  // Of forward's output, if they are known.

  // If `disposable`, the input's gradient may take the place of `grad`.
  Gradients gradients(const Tensor& grad, Wanted wanted, bool disposable) const;
  // The same from ATen operators, for create_graph=True and forward-mode AD.
  Gradients differentiable_gradients(const Tensor& grad) const;
};

}  // namespace dnnl_norm
