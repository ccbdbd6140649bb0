// The kernel operators that the autograd function calls. Their schemas stand beside their code.
//
// `stats` is (2, C): means, then biased variances. With `for_backward`, the forward operators
// return it and the workspace; without, both are empty.
#pragma once

#include <array>
#include <tuple>

#include "ops/batch_norm/transform.h"

namespace dnnl_norm {

// Raises what forward would, and runs nothing. With a momentum, the statistics are running ones.
void check_forward(const Tensor& input, const Tensor& mean, const Tensor& variance,
                   std::optional<double> momentum, const Transform& transform);

std::tuple<Tensor, Tensor, Tensor> batch_norm_forward(
    const Tensor& input, const OptionalTensor& mean, const OptionalTensor& variance,
    const OptionalTensor& weight, const OptionalTensor& bias, const OptionalTensor& residual,
    double eps, ActivationName activation, double slope, bool for_backward);

std::tuple<Tensor, Tensor, Tensor> batch_norm_update(
    const Tensor& input, const Tensor& running_mean, const Tensor& running_var, double momentum,
    const OptionalTensor& weight, const OptionalTensor& bias, const OptionalTensor& residual,
    double eps, ActivationName activation, double slope, bool for_backward);

std::tuple<OptionalTensor, Tensor, Tensor> batch_norm_track(
    const Tensor& input, const Tensor& running_mean, const Tensor& running_var, double momentum,
    const Tensor& counter, bool cumulative, const OptionalTensor& weight,
    const OptionalTensor& bias, const OptionalTensor& residual, double eps,
    ActivationName activation, double slope, bool for_backward, bool inplace);

std::tuple<Tensor, Tensor> batch_norm_forward_into(
    const Tensor& output, const Tensor& input, const OptionalTensor& mean,
    const OptionalTensor& variance, std::optional<double> momentum, const OptionalTensor& weight,
    const OptionalTensor& bias, const OptionalTensor& residual, double eps,
    ActivationName activation, double slope, bool for_backward);

std::tuple<Tensor, Tensor, Tensor, Tensor> batch_norm_backward(
    const Tensor& grad_output, const OptionalTensor& input, const Tensor& stats,
    const OptionalTensor& workspace, const OptionalTensor& weight, const OptionalTensor& bias,
    const OptionalTensor& residual, double eps, ActivationName activation, double slope,
    bool frozen, const OptionalTensor& rank_sums, std::array<bool, 4> wanted,
    at::IntArrayRef strides, const OptionalTensor& count, const OptionalTensor& mask);

std::tuple<Tensor, Tensor, Tensor> batch_norm_backward_into(
    const Tensor& grad_input, const Tensor& grad_output, const OptionalTensor& input,
    const Tensor& stats, const OptionalTensor& workspace, const OptionalTensor& weight,
    const OptionalTensor& bias, const OptionalTensor& residual, double eps,
    ActivationName activation, double slope, bool frozen, std::array<bool, 3> wanted);

}  // namespace dnnl_norm
