// The differentiable batch_norm operator.
#include "ops/batch_norm.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/where.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "autograd/dispatch.h"

namespace dnnl_norm {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Everything about a call that is not differentiated.
struct Settings {
  const OptionalTensor &running_mean, &running_var;
  bool training;
  double momentum, eps;
  Activation activation;
  double slope;
  bool inplace = false, keep_input = false;
};

// Returns the output, the stats and the workspace.
std::tuple<Tensor, Tensor, Tensor> run_forward(const Tensor& input, const OptionalTensor& weight,
                                               const OptionalTensor& bias,
                                               const OptionalTensor& residual, const Settings& s,
                                               bool for_backward) {
  const bool update = s.training && or_undefined(s.running_mean).defined();
  const ActivationName activation = activation_name(s.activation);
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

// What forward left for backward. Gradients are in the order input, weight, bias, residual.
struct Saved {
  const Tensor &input, &weight, &bias, &residual, &stats, &workspace;
  double eps, slope;
  Activation activation;
  bool frozen;
  std::vector<int64_t> strides;

  variable_list run_kernel(const Tensor& grad, bool constant_stats,
                           std::array<bool, 4> wanted) const {
    auto [dx, dweight, dbias, dresidual] = call_operator<batch_norm_backward>(
        "dnnl_norm::_batch_norm_backward", grad, or_none(input), stats, or_none(workspace),
        or_none(weight), or_none(bias), or_none(residual), eps, activation_name(activation), slope,
        constant_stats, std::nullopt, wanted, strides);
    return {std::move(dx), std::move(dweight), std::move(dbias), std::move(dresidual)};
  }

  variable_list gradients(const Tensor& grad, std::array<bool, 4> wanted) const {
    const bool passes_through = activation == Activation::kNone;
    wanted[3] = wanted[3] && !passes_through;
    variable_list grads = run_kernel(grad, frozen, wanted);
    if (passes_through) grads[3] = grad;
    return grads;
  }

  // The same gradients from ATen operators, for create_graph=True.
  variable_list differentiable_gradients(const Tensor& grad) const {
    const auto type = compute_type(grad.scalar_type());
    std::vector<int64_t> axes{0}, channel_shape(grad.dim(), 1);
    for (int64_t axis = 2; axis < grad.dim(); ++axis) axes.push_back(axis);
    channel_shape[1] = grad.size(1);
    const int64_t count = std::max<int64_t>(1, grad.numel() / std::max<int64_t>(1, grad.size(1)));
    const auto per_channel = [&](const Tensor& t) { return t.to(type).reshape(channel_shape); };
    const auto average = [&](const Tensor& t) { return t.sum(axes, true) / count; };

    Tensor invstd = per_channel((stats[1] + eps).rsqrt()), xhat;
    if (input.defined()) {
      const Tensor center = stats[0].to(type);
      Tensor centered = input.to(type) - per_channel(center);
      centered = centered - (frozen ? per_channel(stats[0] - center) : average(centered));
      if (!frozen) invstd = (average(centered * centered) + eps).rsqrt();
      xhat = centered * invstd;
    }

    Tensor g = grad.to(type);
    if (is_gated(activation)) {
      const Tensor factor = run_kernel(at::ones_like(grad), true, {false, false, false, true})[3];
      g = at::where(factor == 1, g, activation == Activation::kLeakyRelu ? g * slope : factor);
    } else if (is_smooth(activation)) {
      Tensor z = weight.defined() ? xhat * per_channel(weight) : xhat;
      if (bias.defined()) z = z + per_channel(bias);
      if (residual.defined()) z = z + residual;
      g = g * smooth_derivative(z);
    }

    Tensor dx = frozen ? g : g - average(g) - xhat * average(g * xhat);
    dx = dx * (weight.defined() ? invstd * per_channel(weight) : invstd);
    return {dx, xhat.defined() ? (g * xhat).sum(axes) : Tensor(), g.sum(axes), g};
  }

  Tensor smooth_derivative(const Tensor& z) const {
    if (activation == Activation::kSilu) {
      const Tensor sigmoid = z.sigmoid();
      return sigmoid * (1 + z * (1 - sigmoid));
    }
    return at::where(z <= -3, 0, at::where(z < 3, z / 3 + 0.5, 1));
  }
};

class BatchNormFunction : public torch::autograd::Function<BatchNormFunction> {
  // These share one entry of saved_data, because each entry adds to the cost of a small call.
  static constexpr int64_t kFrozen = 1, kHasBias = 2, kHasResidual = 4, kActivationUnit = 8;

 public:
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* ctx, const Tensor& input, const OptionalTensor& weight,
                        const OptionalTensor& bias, const OptionalTensor& residual,
                        const Settings& s, Tensor* stats) {
    Tensor output, workspace;
    std::tie(output, *stats, workspace) = run_forward(input, weight, bias, residual, s, true);
    if (s.inplace) ctx->mark_dirty({input});
    const bool smooth = is_smooth(s.activation);
    ctx->save_for_backward({s.keep_input ? input : Tensor(), or_undefined(weight),
                            smooth ? or_undefined(bias) : Tensor(),
                            smooth ? or_undefined(residual) : Tensor(), *stats,
                            is_gated(s.activation) ? workspace : Tensor()});
    auto& data = ctx->saved_data;
    data["eps"] = s.eps;
    data["facts"] = static_cast<int64_t>(s.activation) * kActivationUnit + !s.training * kFrozen +
                    bias.has_value() * kHasBias + residual.has_value() * kHasResidual;
    if (s.activation == Activation::kLeakyRelu) data["slope"] = s.slope;
    // The workspace is in forward's layout, which a saved-tensor hook may not give back.
    if (is_gated(s.activation) && !is_traced(output)) data["strides"] = output.strides();
    return output;
  }

  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    const variable_list t = ctx->get_saved_variables();
    const auto& data = ctx->saved_data;
    const int64_t facts = data.at("facts").toInt();
    const auto activation = static_cast<Activation>(facts / kActivationUnit);
    const auto strides = data.find("strides");
    const Saved saved{
        t[0],
        t[1],
        t[2],
        t[3],
        t[4],
        t[5],
        data.at("eps").toDouble(),
        activation == Activation::kLeakyRelu ? data.at("slope").toDouble() : 0,
        activation,
        (facts & kFrozen) != 0,
        strides == data.end() ? std::vector<int64_t>() : strides->second.toIntVector()};

    // Autograd numbers only the arguments that were present.
    std::array<bool, 4> wanted{true, saved.weight.defined(), (facts & kHasBias) != 0,
                               (facts & kHasResidual) != 0};
    size_t edge = 0;
    for (bool& flag : wanted) flag = flag && ctx->needs_input_grad(edge++);

    variable_list result = c10::GradMode::is_enabled() ? saved.differentiable_gradients(grads[0])
                                                       : saved.gradients(grads[0], wanted);
    for (size_t index = 0; index < wanted.size(); ++index) {
      if (!wanted[index]) result[index] = Tensor();
    }
    result.resize(6);
    return result;
  }

  static bool is_traced(const Tensor& tensor) {
    return tensor.key_set().has_any(c10::python_ks) ||
           tensor.key_set().has(c10::DispatchKey::Functionalize);
  }
};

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

// Stock takes a parameter of any shape that has a value per channel.
OptionalTensor flat(const OptionalTensor& argument) {
  const Tensor& tensor = or_undefined(argument);
  return tensor.defined() && tensor.dim() != 1 ? tensor.reshape({-1}) : or_none(tensor);
}

std::tuple<Tensor, Tensor> batch_norm_eager(const Tensor& input, const OptionalTensor& running_mean,
                                            const OptionalTensor& running_var,
                                            const OptionalTensor& any_weight,
                                            const OptionalTensor& any_bias, bool training,
                                            double momentum, double eps, ActivationName activation,
                                            double slope, const OptionalTensor& any_residual,
                                            bool inplace) {
  Settings s{running_mean, running_var, training, momentum, eps, parse_activation(activation),
             slope};
  const OptionalTensor weight = flat(any_weight), bias = flat(any_bias);
  check_call(input, weight, bias, s);
  OptionalTensor residual = or_none(or_undefined(any_residual));
  if (residual && residual->dtype() != input.dtype()) {
    TORCH_CHECK(residual->is_floating_point(), "expected residual to have a floating-point dtype, ",
                "but got ", residual->scalar_type());
    residual = residual->to(input.scalar_type());
  }

  const bool recording = is_differentiated(input) || is_differentiated(or_undefined(weight)) ||
                         is_differentiated(or_undefined(bias)) ||
                         is_differentiated(or_undefined(residual));
  const bool traced = BatchNormFunction::is_traced(input);
  s.keep_input = recording && (training || traced || is_smooth(s.activation) ||
                               wants_grad(or_undefined(weight)));
  s.inplace =
      inplace && !s.keep_input && !traced &&
      can_overwrite(input, {&weight, &bias, &residual, &running_mean, &running_var}, recording);
  if (!recording) {
    auto [output, stats, workspace] = run_forward(input, weight, bias, residual, s, false);
    return {std::move(output), std::move(stats)};
  }
  for (const Tensor* tensor :
       {&input, &or_undefined(weight), &or_undefined(bias), &or_undefined(residual)}) {
    TORCH_CHECK_NOT_IMPLEMENTED(!tensor->defined() || !tensor->_fw_grad(0).defined(),
                                "expected no forward-mode tangent: for those, call "
                                "torch_dnnl_norm.functional.batch_norm");
  }
  Tensor stats;
  Tensor output = BatchNormFunction::apply(input, weight, bias, residual, s, &stats);
  return {std::move(output), std::move(stats)};
}

Tensor batch_norm(const Tensor& input, const OptionalTensor& running_mean,
                  const OptionalTensor& running_var, const OptionalTensor& weight,
                  const OptionalTensor& bias, bool training, double momentum, double eps,
                  ActivationName activation, double slope, const OptionalTensor& residual) {
  return std::get<0>(batch_norm_eager(input, running_mean, running_var, weight, bias, training,
                                      momentum, eps, activation, slope, residual, false));
}

}  // namespace

TORCH_LIBRARY_IMPL(dnnl_norm, CompositeImplicitAutograd, m) {
  m.impl("batch_norm", batch_norm);
  m.impl("_batch_norm_eager", batch_norm_eager);
}

}  // namespace dnnl_norm
