// The arguments that BatchNorm's forward and backward operators share.
#pragma once

#include <string_view>

#include "common/batch_norm.h"
#include "ops/layout.h"

namespace dnnl_norm {

using ActivationName = std::optional<std::string_view>;

Activation parse_activation(ActivationName name);
ActivationName activation_name(Activation activation);

// Checks that `input` has a channel axis.
void check_batch_norm_rank(const Tensor& input);
void check_channel_vector(const Tensor& vector, const char* name, const Tensor& input);
void check_channel_pair(const Tensor& pair, const char* name, const Tensor& input);

// Two rows of float64, with a value per channel.
Tensor new_channel_pair(const Tensor& input);
// Stands for a result that was not asked for.
Tensor new_nothing(const Tensor& input);
c10::SymInt workspace_size(const Tensor& input);

// What the kernels do to a normalized value.
struct Transform {
  static constexpr const char* kSchema =
      "Tensor? weight, Tensor? bias, Tensor? residual, float eps, str? activation, float slope";

  const Tensor &weight, &bias, &residual, &mask;
  double eps;
  Activation activation;
  double slope;

  Transform(const OptionalTensor& weight, const OptionalTensor& bias,
            const OptionalTensor& residual, double eps, ActivationName activation, double slope,
            const OptionalTensor& mask = std::nullopt)
      : weight(or_undefined(weight)),
        bias(or_undefined(bias)),
        residual(or_undefined(residual)),
        mask(or_undefined(mask)),
        eps(eps),
        activation(parse_activation(activation)),
        slope(slope) {}

  // Backward reads the activation's gates from a workspace, or rebuilds its argument.
  bool uses_workspace() const { return is_gated(activation) && !mask.defined(); }
  bool rebuilds_argument() const { return activation != kIdentity && !uses_workspace(); }

  void check(const Tensor& input) const;
  void check_apart_from(const Tensor& written, const char* name) const;
  void describe(BatchNormProblem& problem, const Tensor& like, const Layout& layout) const;
  // After describe(). The result holds the bytes that `problem` then points to.
  Tensor describe_mask(BatchNormProblem& problem, const Layout& layout) const;
};

}  // namespace dnnl_norm
