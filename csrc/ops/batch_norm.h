// BatchNorm's kernel operators. schemas.cpp describes their arguments.
#pragma once

#include <array>
#include <string_view>
#include <tuple>

#include "common/activation.h"
#include "ops/tensors.h"

namespace dnnl_norm {

using ActivationName = std::optional<std::string_view>;

Activation parse_activation(ActivationName name);
ActivationName activation_name(Activation activation);

// Checks that `input` has a channel axis.
void check_batch_norm_rank(const Tensor& input);

std::tuple<Tensor, Tensor, Tensor> batch_norm_forward(
    const Tensor& input, const OptionalTensor& mean, const OptionalTensor& variance,
    const OptionalTensor& weight, const OptionalTensor& bias, const OptionalTensor& residual,
    double eps, ActivationName activation, double slope, bool for_backward);

std::tuple<Tensor, Tensor, Tensor> batch_norm_update(
    const Tensor& input, const Tensor& running_mean, const Tensor& running_var, double momentum,
    const OptionalTensor& weight, const OptionalTensor& bias, const OptionalTensor& residual,
    double eps, ActivationName activation, double slope, bool for_backward);

std::tuple<Tensor, Tensor> batch_norm_forward_into(
    const Tensor& output, const Tensor& input, const OptionalTensor& mean,
    const OptionalTensor& variance, std::optional<double> momentum, const OptionalTensor& weight,
    const OptionalTensor& bias, const OptionalTensor& residual, double eps,
    ActivationName activation, double slope, bool for_backward);

std::tuple<Tensor, Tensor, Tensor, Tensor> batch_norm_backward(
    const Tensor& grad_output, const OptionalTensor& input, const Tensor& stats,
    const OptionalTensor& workspace, const OptionalTensor& weight, const OptionalTensor& bias,
    const OptionalTensor& residual, double eps, ActivationName activation, double slope,
    bool frozen, const OptionalTensor& grad_means, std::array<bool, 4> wanted,
    at::IntArrayRef strides);

}  // namespace dnnl_norm
