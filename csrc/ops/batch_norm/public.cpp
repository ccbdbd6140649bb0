// The public batch_norm operator, and its form for eager mode.
#include "ops/batch_norm/public.h"

#include <ATen/ops/empty.h>

#include "ops/batch_norm/autograd.h"
#include "ops/batch_norm/operators.h"
#include "ops/checks.h"
#include "ops/dispatch.h"
#include "ops/registration.h"

namespace dnnl_norm {
namespace {

void check_parameter(const OptionalTensor& argument, const char* name, const Tensor& input) {
  const Tensor& parameter = or_undefined(argument);
  if (!parameter.defined()) return;
  const auto own = input.scalar_type(), wide = compute_type(own);
  TORCH_CHECK(parameter.scalar_type() == own || parameter.scalar_type() == wide, "expected ", name,
              " to have dtype ", own, own == wide ? "" : " or Float", " for a ", own,
              " input, but got ", parameter.scalar_type());
}

void check_call(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
                const Settings& s) {
  check_batch_norm_rank(input);
  check_floating(input, "input");
  check_parameter(weight, "weight", input);
  check_parameter(bias, "bias", input);
  for (const auto& [running, name] :
       {std::pair{&s.running_mean, "running_mean"}, {&s.running_var, "running_var"}}) {
    check_parameter(*running, name, input);
    TORCH_CHECK(s.training || or_undefined(*running).defined(), "expected ", name,
                " in evaluation mode, but got None");
    TORCH_CHECK(!is_differentiated(or_undefined(*running)), "expected ", name,
                " not to require grad: batch_norm is not differentiable with respect to it");
  }
  if (!s.training) return;
  TORCH_CHECK_VALUE(s.eps > 0, "expected eps to be positive during training, but got ", s.eps);
  c10::SymInt count = input.sym_size(0);
  for (int64_t axis = 2; axis < input.dim(); ++axis) count *= input.sym_size(axis);
  TORCH_CHECK_VALUE(!TORCH_GUARD_OR_FALSE(count.sym_eq(1)),
                    "Expected more than 1 value per channel when training, got input size ",
                    input.sym_sizes());
}

// Stock takes a parameter of any shape that has a value per channel.
OptionalTensor flat(const OptionalTensor& argument) {
  const Tensor& tensor = or_undefined(argument);
  return tensor.defined() && tensor.dim() != 1 ? tensor.reshape({-1}) : or_none(tensor);
}

ForwardResults checked_forward(const Tensor& input, const OptionalTensor& running_mean,
                               const OptionalTensor& running_var, const OptionalTensor& any_weight,
                               const OptionalTensor& any_bias, bool training, double momentum,
                               double eps, ActivationName activation, double slope,
                               const OptionalTensor& any_residual, bool inplace,
                               const Tensor* counter = nullptr, bool cumulative = false,
                               bool exact_hooks = false) {
  const Settings s{
      running_mean, running_var, training, momentum,   eps,        parse_activation(activation),
      slope,        inplace,     counter,  cumulative, exact_hooks};
  const OptionalTensor weight = flat(any_weight), bias = flat(any_bias);
  check_call(input, weight, bias, s);
  OptionalTensor residual = or_none(or_undefined(any_residual));
  if (residual && residual->dtype() != input.dtype()) {
    TORCH_CHECK(residual->is_floating_point(), "expected residual to have a floating-point dtype, ",
                "but got ", residual->scalar_type());
    residual = residual->to(input.scalar_type());
  }
  return differentiable_forward(input, weight, bias, residual, s, false);
}

Tensor batch_norm(const Tensor& input, const OptionalTensor& running_mean,
                  const OptionalTensor& running_var, const OptionalTensor& weight,
                  const OptionalTensor& bias, bool training, double momentum, double eps,
                  ActivationName activation, double slope, const OptionalTensor& residual) {
  return checked_forward(input, running_mean, running_var, weight, bias, training, momentum, eps,
                         activation, slope, residual, false)
      .output;
}

std::tuple<OptionalTensor, Tensor> batch_norm_eager(
    const Tensor& input, const OptionalTensor& running_mean, const OptionalTensor& running_var,
    const OptionalTensor& weight, const OptionalTensor& bias, bool training, double momentum,
    double eps, ActivationName activation, double slope, const OptionalTensor& residual,
    bool inplace, const OptionalTensor& counter, bool cumulative, bool exact_hooks) {
  const bool counts = or_undefined(counter).defined();
  TORCH_CHECK_VALUE(counts ? training : !cumulative,
                    "expected a counter only in training, and one for a cumulative average");
  ForwardResults results = checked_forward(input, running_mean, running_var, weight, bias, training,
                                           momentum, eps, activation, slope, residual, inplace,
                                           counts ? &*counter : nullptr, cumulative, exact_hooks);
  if (results.output.is_same(input)) return {std::nullopt, std::move(results.stats)};
  return {std::move(results.output), std::move(results.stats)};
}

Tensor accepts_as_length(const Tensor& input, const OptionalTensor& running_mean,
                         const OptionalTensor& running_var, const OptionalTensor& weight,
                         const OptionalTensor& bias, bool training, double momentum, double eps) {
  TORCH_CHECK(input.defined(), "expected input to be a tensor, but got None");
  return at::empty(
      {batch_norm_accepts(input, running_mean, running_var, weight, bias, training, momentum, eps)},
      input.options());
}

}  // namespace

bool batch_norm_accepts(const Tensor& input, const OptionalTensor& running_mean,
                        const OptionalTensor& running_var, const OptionalTensor& weight,
                        const OptionalTensor& bias, bool training, double momentum, double eps) {
  try {
    check_call(input, weight, bias, {running_mean, running_var, training, momentum, eps});
    const Tensor& mean = or_undefined(running_mean);
    check_forward(input, mean, or_undefined(running_var),
                  training && mean.defined() ? std::optional(momentum) : std::nullopt,
                  {weight, bias, std::nullopt, eps, std::nullopt, 0});
    return std::isfinite(momentum) && std::isfinite(eps) &&
           !TORCH_GUARD_OR_FALSE(input.sym_numel().sym_eq(0));
  } catch (const c10::Error&) {  // Rare, and so the operator's own checks can be the only ones.
    return false;
  }
}

TORCH_LIBRARY_FRAGMENT(dnnl_norm, m) {
  const std::string arguments =
      "Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor? weight=None, Tensor? bias=None, "
      "bool training=False, float momentum=0.1, float eps=1e-05, str? activation=None, "
      "float negative_slope=0.01, Tensor? residual=None";
  define(m, "batch_norm(Tensor input, " + arguments + ") -> Tensor", Use::kAnywhere);
  // Returns the output, or None if it has overwritten the input, and the stats.
  define(m,
         "_batch_norm_eager(Tensor(c!) input, " + arguments +
             ", bool inplace=False, Tensor(d!)? counter=None, bool cumulative=False, "
             "bool exact_hooks=False) -> (Tensor?, Tensor)",
         Use::kEagerOnly);
  // The answer is the result's length, since Dynamo can read a shape and cannot trace a bool.
  define(m,
         "_batch_norm_accepts(Tensor input, Tensor? running_mean, Tensor? running_var, Tensor? "
         "weight, Tensor? bias, bool training, float momentum, float eps) -> Tensor",
         Use::kAnywhere);
}

TORCH_LIBRARY_IMPL(dnnl_norm, CompositeImplicitAutograd, m) {
  m.impl("batch_norm", batch_norm);
  m.impl("_batch_norm_eager", batch_norm_eager);
  m.impl("_batch_norm_accepts", accepts_as_length);
}

}  // namespace dnnl_norm
