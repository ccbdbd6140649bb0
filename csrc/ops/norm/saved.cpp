#include "ops/norm/saved.h"

#include <ATen/ops/ones_like.h>

#include "ops/norm/tensor_math.h"

namespace dnnl_norm {

Gradients Saved::gradients(const Tensor& grad, Wanted wanted, bool disposable) const {
  const bool passes_through =
      activation == kIdentity && !mask.defined() && std::exchange(wanted[kResidual], false);
  // That saves fetching a new buffer's lines, and leaves the result in cache for the layer before.
  // Only in the layout that the kernels would choose anyway, which decides the order of the sums.
  const bool in_place = disposable && wanted[kInput] && !passes_through &&
                        (!input.defined() || input.sizes() == grad.sizes()) &&
                        Layout(input.defined() ? input : grad, strides).describes(grad);
  Gradients grads =
      std::apply([](auto&&... each) { return Gradients{std::move(each)...}; },
                 in_place ? Operator<norm_backward_into>::call(
                                "dnnl_norm::_norm_backward_into", *this, grad, grad, or_none(input),
                                stats, or_none(workspace), frozen, wanted)
                          : Operator<norm_backward>::call("dnnl_norm::_norm_backward", *this, grad,
                                                          or_none(input), stats, or_none(workspace),
                                                          frozen, wanted, strides, {}, {}));
  if (in_place) grads[kInput] = grad;
  if (passes_through) grads[kResidual] = grad;
  return grads;
}

Tensor Saved::spread(const Tensor& vector, const Tensor& like) {
  std::vector<int64_t> shape(like.dim(), 1);
  shape[0] = vector.dim() == 2 ? vector.size(0) : 1, shape[1] = vector.size(-1);
  return vector.to(like.scalar_type()).reshape(shape);
}

Tensor Saved::selected(const Tensor& values) const {
  return mask.defined() ? at::where(mask.unsqueeze(1), values, 0) : values;
}

Tensor Saved::count(const Tensor& like) const {
  if (mask.defined()) return mask.sum().clamp_min(1);
  return TensorMath::broadcast(divisor(like.numel() / std::max<int64_t>(1, like.size(1))));
}

Tensor Saved::average(const Tensor& values) const {
  std::vector<int64_t> cells(values.dim(), 1);
  cells[0] = group_size ? values.size(0) : 1, cells[1] = values.size(1);
  const Tensor sums = values.sum_to_size(cells);
  if (!group_size) return sums / count(values);
  const Tensor groups = sums.reshape({cells[0], cells[1] / group_size, group_size});
  const double positions = divisor(values.numel() / std::max<int64_t>(1, sums.numel()));
  return (groups.mean(2, true).expand(groups.sizes()) / positions).reshape(cells);
}

std::pair<Tensor, Tensor> Saved::through_activation(const Tensor& grad, const Tensor& z) const {
  std::pair<Tensor, Tensor> grads;
  Activations::visit(activation, [&](auto act) {
    const Tensor slope = act.kLearned ? spread(slopes, z) : Tensor();
    if constexpr (act.kNeedsArgument) {
      grads.first = gradient_at<decltype(act), TensorMath>(grad, z, slope);
    }
    if constexpr (act.kLearned) {
      const Tensor terms = act.template slope_gradient<TensorMath>(grad, z);
      grads.second = terms.sum_to_size(slope.sizes()).reshape(slopes.sizes());
    }
  });
  return grads;
}

Gradients Saved::composite_gradients(const Tensor& grad) const {
  const auto type = compute_type(grad.scalar_type());
  Tensor g = selected(grad.to(type)), dslopes;
  const Tensor moments =
      group_size
          ? stats.reshape({2, g.size(0), g.size(1) / group_size}).repeat_interleave(group_size, 2)
          : stats;
  Tensor invstd = spread((moments[1] + eps).rsqrt(), g), xhat;
  if (input.defined()) {
    const Tensor center = moments[0].to(type);
    Tensor centered = selected(input.to(type) - spread(center, g));
    centered = selected(centered - (frozen ? spread(moments[0] - center, g) : average(centered)));
    if (!frozen) invstd = (average(centered * centered) + eps).rsqrt();
    xhat = centered * invstd;
  }

  if (is_gated(activation)) {
    const Tensor factor = gradients(at::ones_like(grad), only({kResidual}))[kResidual];
    g = at::where(factor == 1, g, leaks(activation) ? g * slope : factor);
  } else if (needs_argument(activation)) {
    Tensor z = weight.defined() ? xhat * spread(weight, g) : xhat;
    if (bias.defined()) z = z + spread(bias, g);
    if (residual.defined()) z = z + selected(residual);
    std::tie(g, dslopes) = through_activation(g, z);
  }

  const auto summed = [&](const Tensor& terms, const Tensor& parameter) {
    const Tensor like = parameter.defined() ? parameter : g.new_empty({g.size(1)});
    return terms.sum_to_size(spread(like, g).sizes()).reshape(like.sizes());
  };
  const Tensor weighted = weight.defined() ? g * spread(weight, g) : g;
  const Tensor dx =
      frozen ? weighted : selected(weighted - average(weighted) - xhat * average(weighted * xhat));
  return {dx * invstd, xhat.defined() ? summed(g * xhat, weight) : Tensor(), summed(g, bias), g,
          dslopes};
}

}  // namespace dnnl_norm
