// The arguments that the norms' forward and backward operators share.
#pragma once

#include <string_view>

#include "common/backend.h"
#include "ops/dispatch.h"
#include "ops/layout.h"

namespace dnnl_norm {

using ActivationName = std::optional<std::string_view>;

Activation parse_activation(ActivationName name);
ActivationName activation_name(Activation activation);

// Checks that `input` has a channel axis.
void check_norm_rank(const Tensor& input);
void check_channel_vector(const Tensor& vector, const char* name, const Tensor& input);
// The public operators take the input's dtype, or the one that it is computed in.
void check_parameter_dtype(const Tensor& parameter, const char* name, const Tensor& input);

c10::SymInt workspace_size(const Tensor& input);

// What the kernels do to a normalized value. Any of its tensors may be undefined.
struct Transform : Epilogue<Tensor, Tensor> {
  // The last arguments of every private operator that takes one.
  static constexpr const char* kSchema =
      "Tensor? weight, Tensor? bias, Tensor? residual, float eps, str? activation, float slope, "
      "Tensor? slopes=None, Tensor? mask=None, int group_size=0";

  Tensor weight, bias, mask;
  double eps;
  // 0 for BatchNorm. Otherwise so many channels of a sample share their statistics, and the weight
  // and the bias may each be dense with the shape (N, C).
  int64_t group_size = 0;

  static Transform of(const OptionalTensor& weight, const OptionalTensor& bias,
                      const OptionalTensor& residual, double eps, ActivationName activation,
                      double slope, const OptionalTensor& slopes, const OptionalTensor& mask,
                      int64_t group_size = 0);

  // For the public operators: flattens the slopes, and casts the residual.
  void fit_epilogue(const Tensor& input);
  void check(const Tensor& input) const;
  // Statistics come for each channel, or each group. `stats` has a row of means, and one of
  // variances.
  void check_statistic(const Tensor& vector, const char* name, const Tensor& input) const;
  void check_stats(const Tensor& stats, const Tensor& input) const;
  Tensor new_stats(const Tensor& input) const;
  // The contiguous layout, if the kernels cannot run in `preferred`.
  std::optional<Layout> other_layout(const Tensor& like, const Layout& preferred, bool has_bits,
                                     const Backend& backend) const;
  void check_apart_from(const Tensor& written, const char* name) const;
  // All but the residual. The result holds the mask's bytes, which `problem` then points to.
  [[nodiscard]] Tensor describe(NormProblem& problem, const Tensor& like,
                                const Layout& layout) const;

 private:
  c10::SymInt statistics(const Tensor& input) const;
  void check_parameter(const Tensor& parameter, const char* name, const Tensor& input) const;
};

// Makes an operator of a function whose first argument is a Transform.
template <auto kFunction>
struct Operator;

template <class Result, class... Args, Result (*kFunction)(const Transform&, Args...)>
struct Operator<kFunction> {
  static Result kernel(Args... args, const OptionalTensor& weight, const OptionalTensor& bias,
                       const OptionalTensor& residual, double eps, ActivationName activation,
                       double slope, const OptionalTensor& slopes, const OptionalTensor& mask,
                       int64_t group_size) {
    return kFunction(
        Transform::of(weight, bias, residual, eps, activation, slope, slopes, mask, group_size),
        args...);
  }

  static Result call(const char* name, const Transform& t, Args... args) {
    return call_operator<kernel>(name, args..., or_none(t.weight), or_none(t.bias),
                                 or_none(t.residual), t.eps, activation_name(t.activation), t.slope,
                                 or_none(t.slopes), or_none(t.mask), t.group_size);
  }
};

}  // namespace dnnl_norm
