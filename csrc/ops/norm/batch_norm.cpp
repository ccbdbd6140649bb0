// The public batch_norm operator, and its form for eager mode.
#include "ops/norm/batch_norm.h"

#include <ATen/ops/empty.h>

#include "ops/checks.h"
#include "ops/dispatch.h"
#include "ops/norm/autograd.h"
#include "ops/norm/operators.h"
#include "ops/registration.h"

namespace dnnl_norm {
namespace {

void check_call(const Transform& t, const Tensor& input, const Settings& s) {
  check_norm_rank(input);
  check_floating(input, "input");
  check_parameter_dtype(t.weight, "weight", input);
  check_parameter_dtype(t.bias, "bias", input);
  TORCH_CHECK_VALUE(!t.group_size, "expected no group_size");
  for (const auto& [running, name] : {std::pair{&or_undefined(s.running_mean), "running_mean"},
                                      {&or_undefined(s.running_var), "running_var"}}) {
    check_parameter_dtype(*running, name, input);
    TORCH_CHECK(s.training || running->defined(), "expected ", name,
                " in evaluation mode, but got None");
    TORCH_CHECK(!is_differentiated(*running), "expected ", name,
                " not to require grad: batch_norm is not differentiable with respect to it");
  }
  if (!s.training) return;
  TORCH_CHECK_VALUE(t.eps > 0, "expected eps to be positive during training, but got ", t.eps);
  if (t.mask.defined()) return;
  c10::SymInt count = input.sym_size(0);
  for (int64_t axis = 2; axis < input.dim(); ++axis) count *= input.sym_size(axis);
  TORCH_CHECK_VALUE(!TORCH_GUARD_OR_FALSE(count.sym_eq(1)),
                    "Expected more than 1 value per channel when training, got input size ",
                    input.sym_sizes());
}

Tensor checked_forward(Transform t, const Tensor& input, const Settings& s) {
  // Stock takes a parameter of any shape that has a value per channel.
  for (Tensor* vector : {&t.weight, &t.bias}) {
    if (vector->defined() && vector->dim() != 1) *vector = vector->reshape({-1});
  }
  check_call(t, input, s);
  t.fit_epilogue(input);
  return std::get<0>(differentiable_forward(t, input, s, false));
}

Tensor batch_norm(const Tensor& input, const OptionalTensor& running_mean,
                  const OptionalTensor& running_var, const OptionalTensor& weight,
                  const OptionalTensor& bias, bool training, double momentum, double eps,
                  ActivationName activation, double slope, const OptionalTensor& residual,
                  const OptionalTensor& slopes, const OptionalTensor& mask) {
  return checked_forward(
      Transform::of(weight, bias, residual, eps, activation, slope, slopes, mask), input,
      {running_mean, running_var, training, momentum});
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

Tensor batch_norm_eager(const Transform& transform, const Tensor& input,
                        const OptionalTensor& running_mean, const OptionalTensor& running_var,
                        bool training, double momentum, bool inplace, const OptionalTensor& counter,
                        bool cumulative, bool exact_hooks) {
  TORCH_CHECK_VALUE(or_undefined(counter).defined() ? training : !cumulative,
                    "expected a counter only in training, and one for a cumulative average");
  Tensor output = checked_forward(transform, input,
                                  {running_mean, running_var, training, momentum, inplace,
                                   or_none(or_undefined(counter)), cumulative, exact_hooks});
  return output.is_same(input) ? Tensor() : output;
}

bool batch_norm_accepts(const Tensor& input, const OptionalTensor& running_mean,
                        const OptionalTensor& running_var, const OptionalTensor& weight,
                        const OptionalTensor& bias, bool training, double momentum, double eps) {
  try {
    const Transform transform = Transform::of(weight, bias, {}, eps, {}, 0, {}, {});
    check_call(transform, input, {running_mean, running_var, training, momentum});
    const Tensor& mean = or_undefined(running_mean);
    check_forward(transform, input, mean, or_undefined(running_var),
                  training && mean.defined() ? std::optional(momentum) : std::nullopt);
    return std::isfinite(momentum) && std::isfinite(eps) &&
           !TORCH_GUARD_OR_FALSE(input.sym_numel().sym_eq(0));
  } catch (const c10::Error&) {  // Rare, and so the operator's own checks can be the only ones.
    return false;
  }
}

TORCH_LIBRARY_FRAGMENT(dnnl_norm, m) {
  define(m,
         "batch_norm(Tensor input, Tensor(a!)? running_mean, Tensor(b!)? running_var, "
         "Tensor? weight=None, Tensor? bias=None, bool training=False, float momentum=0.1, "
         "float eps=1e-05, str? activation=None, float negative_slope=0.01, Tensor? residual=None, "
         "Tensor? slopes=None, Tensor? mask=None) -> Tensor",
         Use::kAnywhere);
  define(m,
         c10::str("_batch_norm_eager(Tensor(c!) input, Tensor(a!)? running_mean, Tensor(b!)? "
                  "running_var, bool training, float momentum, bool inplace, Tensor(d!)? counter, "
                  "bool cumulative, bool exact_hooks, ",
                  Transform::kSchema, ") -> Tensor"),
         Use::kEagerOnly);
  // The answer is the result's length, since Dynamo can read a shape and cannot trace a bool.
  define(m,
         "_batch_norm_accepts(Tensor input, Tensor? running_mean, Tensor? running_var, Tensor? "
         "weight, Tensor? bias, bool training, float momentum, float eps) -> Tensor",
         Use::kAnywhere);
}

TORCH_LIBRARY_IMPL(dnnl_norm, CompositeImplicitAutograd, m) {
  m.impl("batch_norm", batch_norm);
  m.impl("_batch_norm_eager", Operator<batch_norm_eager>::kernel);
  m.impl("_batch_norm_accepts", accepts_as_length);
}

}  // namespace dnnl_norm
