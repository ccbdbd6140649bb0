// What forward leaves for backward, and the gradients that follow from it.
#pragma once

#include "ops/norm/operators.h"

namespace dnnl_norm {

// In the order of Result.
using Gradients = std::array<Tensor, kResults>;

struct Saved : Transform {
  Tensor input, stats, workspace;
  bool frozen;
  std::vector<int64_t> strides;  // Of forward's output, if they are known.
  bool has_copies = false;       // The weight, the bias and the slopes are the node's own copies.

  // On the kernels. If `disposable`, the input's gradient may take the place of `grad`.
  Gradients gradients(const Tensor& grad, Wanted wanted, bool disposable = false) const;
  // The same from ATen operators, which autograd and every transform can follow.
  Gradients composite_gradients(const Tensor& grad) const;

  // A value for each channel, or for each of each sample, to be broadcast against `like`.
  static Tensor spread(const Tensor& vector, const Tensor& like);
  // Zero at the positions that do not count, whatever they held.
  Tensor selected(const Tensor& values) const;
  // How many values each channel of `like` has, but at least 1.
  Tensor count(const Tensor& like) const;
  // The mean of the values that share their statistics, to be broadcast.
  Tensor average(const Tensor& values) const;
  // For an activation that needs its argument `z`: the gradients of that, and of the slopes.
  std::pair<Tensor, Tensor> through_activation(const Tensor& grad, const Tensor& z) const;
};

}  // namespace dnnl_norm
