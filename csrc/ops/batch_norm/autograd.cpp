#include "ops/batch_norm/autograd.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "ops/batch_norm/saved.h"
#include "ops/dispatch.h"
#include "ops/ownership.h"

namespace dnnl_norm {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

std::tuple<Tensor, Tensor, Tensor> run_forward(const Tensor& input, const OptionalTensor& weight,
                                               const OptionalTensor& bias,
                                               const OptionalTensor& residual, const Settings& s,
                                               bool for_backward) {
  const bool update = s.training && or_undefined(s.running_mean).defined();
  const ActivationName activation = activation_name(s.activation);
  if (s.counter) {
    auto [output, stats, workspace] = call_operator<batch_norm_track>(
        "dnnl_norm::_batch_norm_track", input, or_undefined(s.running_mean),
        or_undefined(s.running_var), s.momentum, *s.counter, s.cumulative, weight, bias, residual,
        s.eps, activation, s.slope, for_backward, s.inplace);
    return {std::move(output).value_or(input), std::move(stats), std::move(workspace)};
  }
  if (s.inplace) {
    auto [stats, workspace] = call_operator<batch_norm_forward_into>(
        "dnnl_norm::_batch_norm_forward_into", input, input, s.running_mean, s.running_var,
        update ? std::optional(s.momentum) : std::nullopt, weight, bias, residual, s.eps,
        activation, s.slope, for_backward);
    return {input, stats, workspace};
  }
  if (update) {
    return call_operator<batch_norm_update>("dnnl_norm::_batch_norm_update", input, *s.running_mean,
                                            or_undefined(s.running_var), s.momentum, weight, bias,
                                            residual, s.eps, activation, s.slope, for_backward);
  }
  return call_operator<batch_norm_forward>("dnnl_norm::_batch_norm_forward", input, s.running_mean,
                                           s.running_var, weight, bias, residual, s.eps, activation,
                                           s.slope, for_backward);
}

Tensor copy_of(const OptionalTensor& vector) {
  return or_undefined(vector).defined() ? vector->clone() : Tensor();
}

// The values of `copy`, with the derivative of `original`.
Tensor reattached(const Tensor& copy, const Tensor& original) {
  return wants_grad(original) ? copy + (original - original.detach()) : copy;
}

class BatchNormFunction : public torch::autograd::Function<BatchNormFunction> {
  // These share one entry of saved_data, because each entry adds to the cost of a small call.
  struct Flags {
    Activation activation;
    bool frozen, has_bias, has_residual, hides;
  };

  // The saved tensors. From kStats on they are our own, and a hook that compresses what it gets
  // would ruin them, so only hooks that are known to be exact get those.
  enum Slot { kInput, kWeight, kResidual, kStats, kWorkspace, kWeightCopy, kBiasCopy };

 public:
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* ctx, const Tensor& input, const OptionalTensor& weight,
                        const OptionalTensor& bias, const OptionalTensor& residual,
                        const Settings& s, bool keep_input, ForwardResults* results) {
    Tensor output;
    std::tie(output, results->stats, results->workspace) =
        run_forward(input, weight, bias, residual, s, true);
    if (s.inplace) ctx->mark_dirty({input});
    ctx->set_materialize_grads(false);
    const bool smooth = is_smooth(s.activation), gated = is_gated(s.activation);
    variable_list kept{keep_input ? input : Tensor(), or_undefined(weight),
                       smooth ? or_undefined(residual) : Tensor(), results->stats,
                       gated ? results->workspace : Tensor()};
    auto& data = ctx->saved_data;
    if (smooth) {  // Its argument must be rebuilt as it was, whatever happens to the parameters.
      kept.insert(kept.end(), {copy_of(weight), copy_of(bias)});
      if (or_undefined(bias).defined() && bias->requires_grad()) data["bias"] = *bias;
    }
    const bool hides = !s.exact_hooks && at::SavedTensorDefaultHooks::get_hooks();
    if (hides) {
      data["hidden"] = variable_list(kept.begin() + kStats, kept.end());
      kept.resize(kStats);
    }
    ctx->save_for_backward(std::move(kept));
    data["eps"] = s.eps;
    data["flags"] = bit_cast<int64_t>(Flags{s.activation, !s.training, or_undefined(bias).defined(),
                                            or_undefined(residual).defined(), hides});
    if (leaks(s.activation)) data["slope"] = s.slope;
    // Whatever layout a hook gives the input, backward then seldom has to reorder the workspace.
    if (gated && !is_traced(output)) data["strides"] = output.strides();
    return output;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const Tensor& grad = grads[0];
    if (!grad.defined()) return variable_list(7);
    variable_list t = ctx->get_saved_variables();
    auto& data = ctx->saved_data;
    const auto flags = bit_cast<Flags>(data.at("flags").toInt());
    if (flags.hides) {
      for (Tensor& each : data.at("hidden").toTensorVector()) t.push_back(std::move(each));
      if (!torch::autograd::get_current_graph_task_keep_graph()) data.erase("hidden");
    }
    for (Tensor* full : {&t[kInput], &t[kResidual]}) {  // A hook may have cast them.
      if (full->defined() && full->dtype() != grad.dtype()) *full = full->type_as(grad);
    }
    Tensor bias;
    if (is_smooth(flags.activation)) {
      const auto original = data.find("bias");
      bias =
          reattached(t[kBiasCopy], original == data.end() ? Tensor() : original->second.toTensor());
      t[kWeight] = reattached(t[kWeightCopy], t[kWeight]);
    }
    const auto strides = data.find("strides");
    const double eps = data.at("eps").toDouble();
    const double slope = leaks(flags.activation) ? data.at("slope").toDouble() : 0;
    Saved saved{t[kInput],     t[kWeight], bias,  t[kResidual],     t[kStats],
                t[kWorkspace], eps,        slope, flags.activation, flags.frozen};
    if (strides != data.end()) saved.strides = strides->second.toIntVector();

    // Autograd numbers only the arguments that were present.
    Wanted wanted{true, saved.weight.defined(), flags.has_bias, flags.has_residual};
    size_t edge = 0;
    for (bool& flag : wanted) flag = flag && ctx->needs_input_grad(edge++);

    variable_list result = c10::GradMode::is_enabled() || has_tangent(grad)
                               ? saved.differentiable_gradients(grad)
                               : saved.gradients(grad, wanted, can_overwrite_gradient(grad));
    for (size_t index = 0; index < wanted.size(); ++index) {
      if (!wanted[index]) result[index] = Tensor();
    }
    result.resize(7);
    return result;
  }
};

// Whether overwriting `input` is legal for autograd, and leaves the other arguments intact.
bool can_overwrite(const Tensor& input, std::initializer_list<const OptionalTensor*> others,
                   bool recording) {
  if (!input.is_non_overlapping_and_dense() || input.is_neg()) return false;
  if (input.is_inference() && !c10::InferenceMode::is_enabled()) return false;
  if (recording && (input.is_view() || (input.is_leaf() && input.requires_grad()))) return false;
  for (const OptionalTensor* argument : others) {
    const Tensor& other = or_undefined(*argument);
    if (other.defined() && other.is_alias_of(input)) return false;
  }
  return true;
}

// A traced graph holds the two operators below, and may be differentiated.
std::tuple<Tensor, Tensor, Tensor> as_operator(const Tensor& input, const OptionalTensor& weight,
                                               const OptionalTensor& bias,
                                               const OptionalTensor& residual, const Settings& s,
                                               bool for_backward) {
  check_batch_norm_rank(input);
  TORCH_CHECK(!is_differentiated(or_undefined(s.running_mean)) &&
                  !is_differentiated(or_undefined(s.running_var)),
              "expected the given statistics not to require grad: batch_norm is not ",
              "differentiable with respect to them");
  auto [output, stats, workspace] =
      differentiable_forward(input, weight, bias, residual, s, for_backward);
  if (for_backward || !output.requires_grad()) return {output, stats, workspace};
  return {output, new_nothing(input), at::empty({0}, workspace.options())};
}

std::tuple<Tensor, Tensor, Tensor> forward_with_autograd(
    const Tensor& input, const OptionalTensor& mean, const OptionalTensor& variance,
    const OptionalTensor& weight, const OptionalTensor& bias, const OptionalTensor& residual,
    double eps, ActivationName activation, double slope, bool for_backward) {
  const bool training = !or_undefined(mean).defined();
  const Settings s{mean, variance, training, 0, eps, parse_activation(activation), slope};
  return as_operator(input, weight, bias, residual, s, for_backward);
}

std::tuple<Tensor, Tensor, Tensor> update_with_autograd(
    const Tensor& input, const Tensor& running_mean, const Tensor& running_var, double momentum,
    const OptionalTensor& weight, const OptionalTensor& bias, const OptionalTensor& residual,
    double eps, ActivationName activation, double slope, bool for_backward) {
  const OptionalTensor mean = running_mean, variance = running_var;
  const Settings s{mean, variance, true, momentum, eps, parse_activation(activation), slope};
  return as_operator(input, weight, bias, residual, s, for_backward);
}

}  // namespace

ForwardResults differentiable_forward(const Tensor& input, const OptionalTensor& weight,
                                      const OptionalTensor& bias, const OptionalTensor& residual,
                                      Settings s, bool for_backward) {
  const bool recording = is_differentiated(input) || is_differentiated(or_undefined(weight)) ||
                         is_differentiated(or_undefined(bias)) ||
                         is_differentiated(or_undefined(residual));
  const bool traced = (recording || s.inplace) && is_traced(input);
  const bool keep_input = recording && (s.training || traced || is_smooth(s.activation) ||
                                        wants_grad(or_undefined(weight)));
  s.inplace =
      s.inplace && !keep_input && !traced &&
      can_overwrite(input, {&weight, &bias, &residual, &s.running_mean, &s.running_var}, recording);
  ForwardResults results;
  if (!recording) {
    std::tie(results.output, results.stats, results.workspace) =
        run_forward(input, weight, bias, residual, s, for_backward);
    return results;
  }
  for (const Tensor* tensor :
       {&input, &or_undefined(weight), &or_undefined(bias), &or_undefined(residual)}) {
    TORCH_CHECK_NOT_IMPLEMENTED(!has_tangent(*tensor),
                                "expected no forward-mode tangent: for those, call "
                                "torch_dnnl_norm.functional.batch_norm");
  }
  results.output = BatchNormFunction::apply(input, weight, bias, residual, s, keep_input, &results);
  return results;
}

TORCH_LIBRARY_IMPL(dnnl_norm, Autograd, m) {
  m.impl("_batch_norm_forward", forward_with_autograd);
  m.impl("_batch_norm_update", update_with_autograd);
}

}  // namespace dnnl_norm
