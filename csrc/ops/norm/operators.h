// The kernel operators that the autograd nodes call. Their schemas stand beside their code.
//
// `stats` has a row of means, and one of biased variances. A result that was not asked for is
// undefined.
#pragma once

#include <array>
#include <tuple>

#include "ops/norm/transform.h"

namespace dnnl_norm {

// The output and, only `for_backward`, the stats and the workspace.
using ForwardResults = std::tuple<Tensor, Tensor, Tensor>;

// Backward's results: five gradients, and the sums of g and of g * xhat as (2, C) in float64.
enum Result { kInput, kWeight, kBias, kResidual, kSlopes, kSums, kResults };
using Wanted = std::array<bool, kResults>;

inline Wanted only(std::initializer_list<Result> results) {
  Wanted wanted{};
  for (const Result result : results) wanted[result] = true;
  return wanted;
}

using BackwardResults = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>;

// Raises what forward would, and runs nothing. With a momentum, the statistics are running ones.
void check_forward(const Transform& transform, const Tensor& input, const Tensor& mean,
                   const Tensor& variance, std::optional<double> momentum);

ForwardResults norm_forward(const Transform& transform, const Tensor& input,
                            const OptionalTensor& mean, const OptionalTensor& variance,
                            bool for_backward);

ForwardResults norm_update(const Transform& transform, const Tensor& input,
                           const Tensor& running_mean, const Tensor& running_var, double momentum,
                           bool for_backward);

ForwardResults norm_forward_into(const Transform& transform, const OptionalTensor& output,
                                 const Tensor& input, const OptionalTensor& mean,
                                 const OptionalTensor& variance, std::optional<double> momentum,
                                 const OptionalTensor& counter, bool cumulative, bool for_backward);

BackwardResults norm_backward(const Transform& transform, const Tensor& grad_output,
                              const OptionalTensor& input, const Tensor& stats,
                              const OptionalTensor& workspace, bool frozen, Wanted wanted,
                              at::IntArrayRef strides, const OptionalTensor& rank_sums,
                              const OptionalTensor& count);

BackwardResults norm_backward_into(const Transform& transform, const Tensor& grad_input,
                                   const Tensor& grad_output, const OptionalTensor& input,
                                   const Tensor& stats, const OptionalTensor& workspace,
                                   bool frozen, Wanted wanted);

}  // namespace dnnl_norm
