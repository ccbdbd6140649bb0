// The arguments that BatchNorm's forward and backward operators share.
#pragma once

#include <string_view>

#include "common/batch_norm.h"
#include "ops/dispatch.h"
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
c10::SymInt workspace_size(const Tensor& input);

// What the kernels do to a normalized value. Any of its tensors may be undefined.
struct Transform : Epilogue<Tensor, Tensor> {
  // The last arguments of every private operator that takes one.
  static constexpr const char* kSchema =
      "Tensor? weight, Tensor? bias, Tensor? residual, float eps, str? activation, float slope, "
      "Tensor? slopes=None, Tensor? mask=None";

  Tensor weight, bias, mask;
  double eps;

  static Transform of(const OptionalTensor& weight, const OptionalTensor& bias,
                      const OptionalTensor& residual, double eps, ActivationName activation,
                      double slope, const OptionalTensor& slopes, const OptionalTensor& mask);

  void check(const Tensor& input) const;
  void check_apart_from(const Tensor& written, const char* name) const;
  // All but the residual. The result holds the mask's bytes, which `problem` then points to.
  [[nodiscard]] Tensor describe(BatchNormProblem& problem, const Tensor& like,
                                const Layout& layout) const;
};

// Makes an operator of a function whose first argument is a Transform.
template <auto kFunction>
struct Operator;

template <class Result, class... Args, Result (*kFunction)(const Transform&, Args...)>
struct Operator<kFunction> {
  static Result kernel(Args... args, const OptionalTensor& weight, const OptionalTensor& bias,
                       const OptionalTensor& residual, double eps, ActivationName activation,
                       double slope, const OptionalTensor& slopes, const OptionalTensor& mask) {
    return kFunction(Transform::of(weight, bias, residual, eps, activation, slope, slopes, mask),
                     args...);
  }

  static Result call(const char* name, const Transform& t, Args... args) {
    return call_operator<kernel>(name, args..., or_none(t.weight), or_none(t.bias),
                                 or_none(t.residual), t.eps, activation_name(t.activation), t.slope,
                                 or_none(t.slopes), or_none(t.mask));
  }
};

}  // namespace dnnl_norm
