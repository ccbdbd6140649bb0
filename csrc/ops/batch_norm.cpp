#include "ops/batch_norm.h"

#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "ops/context.h"

namespace dnnl_norm {

Activation parse_activation(ActivationName name) {
  if (!name) return Activation::kNone;
  for (size_t index = 1; index < std::size(kActivationNames); ++index) {
    if (*name == kActivationNames[index]) return static_cast<Activation>(index);
  }
  std::string known = "None";
  for (size_t index = 1; index < std::size(kActivationNames); ++index) {
    known += c10::str(", '", kActivationNames[index], "'");
  }
  TORCH_CHECK_VALUE(false, "expected activation to be one of ", known, ", but got '", *name, "'");
}

ActivationName activation_name(Activation activation) {
  if (activation == Activation::kNone) return std::nullopt;
  return kActivationNames[static_cast<int>(activation)];
}

void check_batch_norm_rank(const Tensor& input) {
  TORCH_CHECK(input.defined(), "expected input to be a tensor, but got None");
  TORCH_CHECK(input.dim() >= 2, "expected input to have at least 2 dimensions, (N, C, ...), ",
              "but got shape ", input.sym_sizes());
}

namespace {

void check_channel_vector(const Tensor& vector, const char* name, const Tensor& input) {
  if (!vector.defined()) return;
  check_device(vector, name, input);
  check_floating(vector, name);
  TORCH_CHECK(vector.dim() == 1 && vector.sym_size(0) == input.sym_size(1), "expected ", name,
              " to have shape [", input.sym_size(1), "], a value per channel, but got ",
              vector.sym_sizes());
}

void check_channel_pair(const Tensor& pair, const char* name, const Tensor& input) {
  check_device(pair, name, input);
  check_floating(pair, name);
  TORCH_CHECK(pair.dim() == 2 && pair.sym_size(0) == 2 && pair.sym_size(1) == input.sym_size(1),
              "expected ", name, " to have shape [2, ", input.sym_size(1), "], but got ",
              pair.sym_sizes());
}

Tensor new_channel_pair(const Tensor& input) {
  return at::empty_symint({2, input.sym_size(1)}, input.options().dtype(at::kDouble));
}

Tensor new_nothing(const Tensor& input) { return at::empty({0}, input.options()); }

c10::SymInt workspace_size(const Tensor& input) {
  return (input.sym_numel() + 7) / 8 + kWorkspacePadding;
}

// The arguments that forward and backward share.
struct Layer {
  const Tensor &weight, &bias, &residual;
  double eps;
  Activation activation;
  double slope;

  Layer(const OptionalTensor& weight, const OptionalTensor& bias, const OptionalTensor& residual,
        double eps, ActivationName activation, double slope)
      : weight(or_undefined(weight)),
        bias(or_undefined(bias)),
        residual(or_undefined(residual)),
        eps(eps),
        activation(parse_activation(activation)),
        slope(slope) {}

  void check(const Tensor& input) const {
    check_channel_vector(weight, "weight", input);
    check_channel_vector(bias, "bias", input);
    check_alike(residual, "residual", input);
    TORCH_CHECK_VALUE(eps >= 0, "expected eps to be non-negative, but got ", eps);
    TORCH_CHECK_VALUE(std::isfinite(slope), "expected negative_slope to be finite, but got ",
                      slope);
  }

  void describe(BatchNormProblem& problem, const Tensor& like, const Layout& layout) const {
    const int64_t channels = layout.size(1), per_channel = like.numel() / channels;
    const int64_t inner = channels == 1 ? per_channel : layout.stride(1);
    problem.shape = {per_channel / inner, channels, inner};
    problem.dtype = kernel_dtype(like);
    problem.activation = activation;
    problem.slope = slope;
    problem.eps = eps;
    problem.weight = channel_vector(weight, "weight");
    problem.bias = channel_vector(bias, "bias");
  }

  void check_apart_from(const Tensor& written, const char* name) const {
    check_disjoint(written, name, weight, "weight");
    check_disjoint(written, name, bias, "bias");
  }
};

struct Forward {
  const Tensor &input, &mean, &variance;
  std::optional<double> momentum;  // If there is one, `mean` and `variance` are running statistics.
  Layer layer;
  bool for_backward;
  Tensor output = {}, stats = {}, workspace = {};

  bool keeps_bits() const { return for_backward && is_gated(layer.activation); }

  void check() const {
    check_batch_norm_rank(input);
    if (input.scalar_type() != at::kChar || !mean.defined() || momentum || for_backward ||
        layer.activation > Activation::kLeakyRelu) {
      check_floating(input, "input");
    }
    TORCH_CHECK_VALUE(mean.defined() == variance.defined() && (mean.defined() || !momentum),
                      "expected running_mean and running_var together, but one is None");
    check_channel_vector(mean, "running_mean", input);
    check_channel_vector(variance, "running_var", input);
    layer.check(input);
    TORCH_CHECK_VALUE(!momentum || std::isfinite(*momentum),
                      "expected momentum to be finite, but got ", *momentum);
  }

  void allocate_saved() {
    stats = for_backward ? new_channel_pair(input) : new_nothing(input);
    workspace = at::empty_symint({keeps_bits() ? workspace_size(input) : 0},
                                 input.options().dtype(at::kByte));
  }

  void check_running(const Tensor& running, const char* name, const Tensor& x,
                     const Tensor& addend) const {
    check_writable_vector(running, name);
    layer.check_apart_from(running, name);
    check_disjoint(running, name, x, "input");
    check_disjoint(running, name, addend, "residual");
  }

  void run(const Layout& layout, bool output_is_new) {
    allocate_saved();
    if (input.is_meta()) return;
    if (input.numel() == 0) {
      stats.zero_();
      workspace.zero_();
      return;
    }
    DeviceContext context(input.device());
    BatchNormForward args{};
    layer.describe(args, input, layout);
    const Tensor x = layout.arrange(input, "input");
    const Tensor addend = layout.arrange(layer.residual, "residual");
    check_storage(mean, "running_mean");
    check_storage(variance, "running_var");
    if (!output_is_new) {
      check_storage(output, "output");
      check_same_or_disjoint(output, "output", x, "input");
      check_same_or_disjoint(output, "output", addend, "residual");
      check_disjoint(output, "output", mean, "running_mean");
      check_disjoint(output, "output", variance, "running_var");
      layer.check_apart_from(output, "output");
    }
    if (momentum) {
      TORCH_CHECK_VALUE(args.shape.per_channel() > 1, "Expected more than 1 value per channel ",
                        "when training, got input size ", input.sizes());
      check_running(mean, "running_mean", x, addend);
      check_running(variance, "running_var", x, addend);
      check_disjoint(mean, "running_mean", variance, "running_var");
      begin_writing(mean);
      begin_writing(variance);
      args.momentum = *momentum;
    }
    if (!output_is_new) begin_writing(output);
    (momentum ? args.running_mean : args.mean) = channel_vector(mean, "running_mean");
    (momentum ? args.running_variance : args.variance) = channel_vector(variance, "running_var");
    args.output = mutable_data_or_null(output);
    args.input = x.const_data_ptr();
    args.residual = data_or_null(addend);
    args.stats = for_backward ? stats.mutable_data_ptr<double>() : nullptr;
    args.workspace = keeps_bits() ? workspace.mutable_data_ptr<uint8_t>() : nullptr;
    context.backend().batch_norm_forward(context, args);
  }

  std::tuple<Tensor, Tensor, Tensor> into_new_output() && {
    check();
    const Layout layout(input);
    output = layout.allocate();
    run(layout, true);
    return {std::move(output), std::move(stats), std::move(workspace)};
  }
};

struct Backward {
  const Tensor &grad_output, &input, &stats, &workspace;
  Layer layer;
  bool frozen;
  const Tensor& grad_means;
  Tensor grad_input = {}, grad_weight = {}, grad_bias = {}, grad_residual = {};

  const Tensor& like() const { return input.defined() ? input : grad_output; }

  void check(bool needs_sums) const {
    check_batch_norm_rank(like());
    check_floating(like(), "input");
    TORCH_CHECK(grad_output.defined() && stats.defined(),
                "expected grad_output and stats to be tensors, but got None");
    TORCH_CHECK_VALUE(input.defined() || (frozen && !needs_sums && !is_smooth(layer.activation)),
                      "expected the input, which these gradients depend on, but got None");
    check_alike(grad_output, "grad_output", like());
    check_channel_pair(stats, "stats", like());
    layer.check(like());
    if (grad_means.defined()) check_channel_pair(grad_means, "grad_means", like());
    if (!is_gated(layer.activation)) return;
    TORCH_CHECK_VALUE(workspace.defined(), "expected the workspace from forward, but got None");
    check_device(workspace, "workspace", like());
    TORCH_CHECK_VALUE(workspace.scalar_type() == at::kByte && workspace.dim() == 1 &&
                          workspace.sym_size(0) >= workspace_size(like()),
                      "expected workspace to be a uint8 vector of at least ",
                      workspace_size(like()), " elements, but got ", workspace.scalar_type(),
                      workspace.sym_sizes());
  }

  Tensor new_parameter_grad(const Tensor& parameter) const {
    const auto type =
        parameter.defined() ? parameter.scalar_type() : compute_type(like().scalar_type());
    return at::empty_symint({like().sym_size(1)}, like().options().dtype(type));
  }

  void allocate(const Layout& layout, bool weight, bool bias, bool residual) {
    if (weight) grad_weight = new_parameter_grad(layer.weight);
    if (bias) grad_bias = new_parameter_grad(layer.bias);
    if (residual) grad_residual = layout.allocate();
  }

  Tensor or_nothing(Tensor& grad) const {
    return grad.defined() ? std::move(grad) : new_nothing(like());
  }

  void run(const Layout& layout, bool grad_input_is_new) {
    if (like().is_meta()) return;
    if (like().numel() == 0) {
      if (grad_weight.defined()) grad_weight.zero_();
      if (grad_bias.defined()) grad_bias.zero_();
      return;
    }
    DeviceContext context(like().device());
    BatchNormBackward args{};
    layer.describe(args, like(), layout);
    args.mean = channel_vector(stats, "stats", 0);
    args.variance = channel_vector(stats, "stats", 1);
    check_storage(workspace, "workspace");
    check_storage(grad_means, "grad_means");
    const Tensor x = layout.arrange(input, "input");
    const Tensor dy = layout.arrange(grad_output, "grad_output");
    const Tensor addend =
        is_smooth(layer.activation) ? layout.arrange(layer.residual, "residual") : Tensor();
    const Tensor bits = is_gated(layer.activation) ? workspace.contiguous() : Tensor();
    const Tensor means = grad_means.defined() ? grad_means.to(at::kDouble).contiguous() : Tensor();
    if (!grad_input_is_new) {
      check_storage(grad_input, "grad_input");
      check_same_or_disjoint(grad_input, "grad_input", dy, "grad_output");
      check_disjoint(grad_input, "grad_input", x, "input");
      check_disjoint(grad_input, "grad_input", addend, "residual");
      check_disjoint(grad_input, "grad_input", bits, "workspace");
      check_disjoint(grad_input, "grad_input", stats.select(0, 0), "stats");
      check_disjoint(grad_input, "grad_input", stats.select(0, 1), "stats");
      layer.check_apart_from(grad_input, "grad_input");
      begin_writing(grad_input);
    }
    args.grad_input = mutable_data_or_null(grad_input);
    args.grad_residual = mutable_data_or_null(grad_residual);
    args.grad_weight = channel_vector(grad_weight, "grad_weight");
    args.grad_bias = channel_vector(grad_bias, "grad_bias");
    args.input = data_or_null(x);
    args.residual = data_or_null(addend);
    args.grad_output = dy.const_data_ptr();
    args.workspace = static_cast<const uint8_t*>(data_or_null(bits));
    args.grad_means = static_cast<const double*>(data_or_null(means));
    args.frozen = frozen;
    context.backend().batch_norm_backward(context, args);
  }
};

const OptionalTensor kNone;

Tensor batch_norm_stats(const Tensor& input) {
  const Tensor none;
  Forward call{input, none, none, std::nullopt, {kNone, kNone, kNone, 0, std::nullopt, 0}, true};
  call.check();
  call.run(Layout(input), true);
  return call.stats;
}

std::tuple<Tensor, Tensor, Tensor> batch_norm_backward_into(
    const Tensor& grad_input, const Tensor& grad_output, const OptionalTensor& input,
    const Tensor& stats, const OptionalTensor& workspace, const OptionalTensor& weight,
    const OptionalTensor& bias, const OptionalTensor& residual, double eps,
    ActivationName activation, double slope, bool frozen, std::array<bool, 3> wanted) {
  const Layer layer(weight, bias, residual, eps, activation, slope);
  Backward call{grad_output, or_undefined(input), stats,     or_undefined(workspace), layer,
                frozen,      or_undefined(kNone), grad_input};
  call.check(wanted[0]);
  TORCH_CHECK(grad_input.defined(), "expected grad_input to be a tensor, but got None");
  check_alike(grad_input, "grad_input", call.like());
  check_dense(grad_input, "grad_input");
  const Layout layout(grad_input);
  call.allocate(layout, wanted[0], wanted[1], wanted[2]);
  call.run(layout, false);
  return {call.or_nothing(call.grad_weight), call.or_nothing(call.grad_bias),
          call.or_nothing(call.grad_residual)};
}

// The sums of g and of g * xhat, in float64.
Tensor batch_norm_grad_sums(const Tensor& grad_output, const OptionalTensor& input,
                            const Tensor& stats, const OptionalTensor& workspace,
                            const OptionalTensor& weight, const OptionalTensor& bias,
                            const OptionalTensor& residual, double eps, ActivationName activation,
                            double slope, at::IntArrayRef strides) {
  const Layer layer(weight, bias, residual, eps, activation, slope);
  Backward call{grad_output, or_undefined(input), stats, or_undefined(workspace), layer,
                true,        or_undefined(kNone)};
  call.check(true);
  Tensor sums = new_channel_pair(call.like());
  call.grad_bias = sums.select(0, 0);
  call.grad_weight = sums.select(0, 1);
  call.run(Layout(call.like(), strides), true);
  return sums;
}

void register_kernels(torch::Library& m) {
  m.impl("_batch_norm_forward", batch_norm_forward);
  m.impl("_batch_norm_update", batch_norm_update);
  m.impl("_batch_norm_forward_into", batch_norm_forward_into);
  m.impl("_batch_norm_stats", batch_norm_stats);
  m.impl("_batch_norm_backward", batch_norm_backward);
  m.impl("_batch_norm_backward_into", batch_norm_backward_into);
  m.impl("_batch_norm_grad_sums", batch_norm_grad_sums);
}

}  // namespace

std::tuple<Tensor, Tensor, Tensor> batch_norm_forward(
    const Tensor& input, const OptionalTensor& mean, const OptionalTensor& variance,
    const OptionalTensor& weight, const OptionalTensor& bias, const OptionalTensor& residual,
    double eps, ActivationName activation, double slope, bool for_backward) {
  const Layer layer(weight, bias, residual, eps, activation, slope);
  return Forward{input, or_undefined(mean), or_undefined(variance), std::nullopt,
                 layer, for_backward}
      .into_new_output();
}

std::tuple<Tensor, Tensor, Tensor> batch_norm_update(
    const Tensor& input, const Tensor& running_mean, const Tensor& running_var, double momentum,
    const OptionalTensor& weight, const OptionalTensor& bias, const OptionalTensor& residual,
    double eps, ActivationName activation, double slope, bool for_backward) {
  const Layer layer(weight, bias, residual, eps, activation, slope);
  return Forward{input, running_mean, running_var, momentum, layer, for_backward}.into_new_output();
}

std::tuple<Tensor, Tensor> batch_norm_forward_into(
    const Tensor& output, const Tensor& input, const OptionalTensor& mean,
    const OptionalTensor& variance, std::optional<double> momentum, const OptionalTensor& weight,
    const OptionalTensor& bias, const OptionalTensor& residual, double eps,
    ActivationName activation, double slope, bool for_backward) {
  const Layer layer(weight, bias, residual, eps, activation, slope);
  Forward call{input, or_undefined(mean), or_undefined(variance), momentum, layer, for_backward,
               output};
  call.check();
  TORCH_CHECK(output.defined(), "expected output to be a tensor, but got None");
  check_alike(output, "output", input);
  check_dense(output, "output");
  call.run(Layout(output), false);
  return {call.stats, call.workspace};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> batch_norm_backward(
    const Tensor& grad_output, const OptionalTensor& input, const Tensor& stats,
    const OptionalTensor& workspace, const OptionalTensor& weight, const OptionalTensor& bias,
    const OptionalTensor& residual, double eps, ActivationName activation, double slope,
    bool frozen, const OptionalTensor& grad_means, std::array<bool, 4> wanted,
    at::IntArrayRef strides) {
  const Layer layer(weight, bias, residual, eps, activation, slope);
  Backward call{grad_output, or_undefined(input),     stats, or_undefined(workspace), layer,
                frozen,      or_undefined(grad_means)};
  call.check(wanted[1]);
  const Layout layout(call.like(), strides);
  if (wanted[0]) call.grad_input = layout.allocate();
  call.allocate(layout, wanted[1], wanted[2], wanted[3]);
  call.run(layout, true);
  return {call.or_nothing(call.grad_input), call.or_nothing(call.grad_weight),
          call.or_nothing(call.grad_bias), call.or_nothing(call.grad_residual)};
}

TORCH_LIBRARY_IMPL(dnnl_norm, CPU, m) { register_kernels(m); }
TORCH_LIBRARY_IMPL(dnnl_norm, CUDA, m) { register_kernels(m); }
TORCH_LIBRARY_IMPL(dnnl_norm, Meta, m) { register_kernels(m); }

}  // namespace dnnl_norm
