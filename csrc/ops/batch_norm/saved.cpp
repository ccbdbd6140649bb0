#include "ops/batch_norm/saved.h"

#include <ATen/ops/ones_like.h>

#include "ops/batch_norm/tensor_math.h"
#include "ops/dispatch.h"

namespace dnnl_norm {
namespace {

Gradients run_kernel(const Saved& s, const Tensor& grad, bool frozen, Wanted wanted) {
  auto [dx, dweight, dbias, dresidual] = call_operator<batch_norm_backward>(
      "dnnl_norm::_batch_norm_backward", grad, or_none(s.input), s.stats, or_none(s.workspace),
      or_none(s.weight), or_none(s.bias), or_none(s.residual), s.eps, activation_name(s.activation),
      s.slope, frozen, std::nullopt, wanted, s.strides, std::nullopt, std::nullopt);
  return {std::move(dx), std::move(dweight), std::move(dbias), std::move(dresidual)};
}

// That saves fetching a new buffer's lines, and leaves the result in cache for the layer before.
// The residual's gradient gets a new buffer, since it is not read until much later.
Gradients run_kernel_in_place(const Saved& s, const Tensor& grad, Wanted wanted) {
  auto [dweight, dbias, dresidual] = call_operator<batch_norm_backward_into>(
      "dnnl_norm::_batch_norm_backward_into", grad, grad, or_none(s.input), s.stats,
      or_none(s.workspace), or_none(s.weight), or_none(s.bias), or_none(s.residual), s.eps,
      activation_name(s.activation), s.slope, s.frozen,
      std::array{wanted[1], wanted[2], wanted[3]});
  return {grad, std::move(dweight), std::move(dbias), std::move(dresidual)};
}

}  // namespace

Gradients Saved::gradients(const Tensor& grad, Wanted wanted, bool disposable) const {
  const bool passes_through = activation == kIdentity && std::exchange(wanted[3], false);
  // Only in the layout that the kernels would choose anyway, which decides the order of the sums.
  if (disposable && wanted[0] && !passes_through &&
      (!input.defined() || input.sizes() == grad.sizes()) &&
      Layout(input.defined() ? input : grad, strides).describes(grad)) {
    return run_kernel_in_place(*this, grad, wanted);
  }
  Gradients grads = run_kernel(*this, grad, frozen, wanted);
  if (passes_through) grads[3] = grad;
  return grads;
}

Gradients Saved::differentiable_gradients(const Tensor& grad) const {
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
    const Tensor factor =
        run_kernel(*this, at::ones_like(grad), true, {false, false, false, true})[3];
    g = at::where(factor == 1, g, leaks(activation) ? g * slope : factor);
  } else if (is_smooth(activation)) {
    Tensor z = weight.defined() ? xhat * per_channel(weight) : xhat;
    if (bias.defined()) z = z + per_channel(bias);
    if (residual.defined()) z = z + residual;
    Activations::visit(activation, [&](auto act) {
      if constexpr (act.kSmooth) g = act.template gradient<TensorMath>(g, z);
    });
  }

  Tensor dx = frozen ? g : g - average(g) - xhat * average(g * xhat);
  dx = dx * (weight.defined() ? invstd * per_channel(weight) : invstd);
  return {dx, xhat.defined() ? (g * xhat).sum(axes) : Tensor(), g.sum(axes), g};
}

}  // namespace dnnl_norm
