#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/autograd.h>

#include "ops/norm/second_order.h"

namespace dnnl_norm {
namespace {

// Autograd's gradients of `results` at `sources`. Anything may be undefined.
template <size_t kSources>
std::array<Tensor, kSources> differentiate(at::TensorList results, at::TensorList of_results,
                                           const std::array<Tensor, kSources>& sources,
                                           bool create_graph) {
  std::vector<Tensor> outputs, grads, inputs;
  for (size_t index = 0; index < results.size(); ++index) {
    if (!of_results[index].defined() || !results[index].requires_grad()) continue;
    outputs.push_back(results[index]);
    grads.push_back(of_results[index]);
  }
  for (const Tensor& source : sources) {
    if (source.defined()) inputs.push_back(source);
  }
  std::array<Tensor, kSources> found;
  if (outputs.empty()) return found;
  const auto all = torch::autograd::grad(outputs, inputs, grads, {}, create_graph, true);
  for (size_t index = 0, next = 0; index < kSources; ++index) {
    if (sources[index].defined()) found[index] = all[next++];
  }
  return found;
}

// A node of its own, which gets no gradient by way of another argument.
Tensor as_source(const Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  return tensor.requires_grad() ? tensor.view_as(tensor) : tensor.detach().requires_grad_();
}

// For groups, for third derivatives, and under transforms.
Gradients by_autograd(Saved s, Tensor grad, const Gradients& of_results) {
  const bool create_graph = c10::GradMode::is_enabled();
  const c10::AutoGradMode recording(true);
  for (Tensor* each : {&s.input, &s.weight, &s.bias, &s.residual, &s.slopes, &grad}) {
    *each = as_source(*each);
  }
  return differentiate(s.composite_gradients(grad), of_results,
                       Gradients{s.input, s.weight, s.bias, s.residual, s.slopes, grad},
                       create_graph);
}

void add_to(Tensor& total, const Tensor& term) {
  if (term.defined()) total = total.defined() ? total.add_(term) : term;
}

// The apply phase alone.
Tensor apply(const Saved& s) {
  return std::get<0>(Operator<norm_forward>::call("dnnl_norm::_norm_forward", s, s.input,
                                                  s.stats[0], s.stats[1], false));
}

// With r the inverse standard deviation, let P(v) = r (v - mean(v) - xhat mean(v xhat)), or r v if
// the statistics are frozen. That is backward without a weight, and it is its own adjoint. Backward
// gives dx = w P(g), dw = sum(g xhat), db = sum(g) and g. For gradients a, b, c and e at those:
//
//   at g   w P(a) + b xhat + c + e
//   at w   sum(g P(a))
//   at x   b P(g) - w r / count (xhat sum(g P(a)) + P(a) sum(g xhat) + P(g) sum(a xhat))
Gradients on_kernels(const Saved& s, const Tensor& grad, const Gradients& of_results) {
  const auto& [a, b, c, e, of_slopes, unused] = of_results;
  Saved plain{{}, s.input, s.stats, {}, s.frozen, s.strides};
  plain.eps = s.eps, plain.mask = s.mask;
  const auto scaled_xhat = [&](const Tensor& weight) {
    Saved scaled = plain;
    scaled.weight = weight;
    return apply(scaled);
  };
  const auto spread = [&](const Tensor& vector) { return Saved::spread(vector, grad); };
  Wanted projection = only({kInput});
  projection[kSums] = !s.frozen;

  Gradients result;
  Tensor at_g, g = s.gradients(grad, only({kResidual}))[kResidual];
  const bool mixes = a.defined() && !s.frozen;
  const Gradients of_g = mixes || b.defined() ? plain.gradients(g, projection) : Gradients{};
  Tensor of_g_factor = b;
  if (a.defined()) {
    const Gradients of_a = plain.gradients(a, projection);
    Tensor product;
    if (s.input.defined()) {  // With a mean of 0 and a variance of 1, the kernels sum a product.
      Saved unit{{}, of_a[kInput], at::zeros_like(s.stats), {}, true};
      unit.eps = 1;
      product = unit.gradients(g, only({kSums}))[kSums][1];
    }
    if (s.weight.defined()) result[kWeight] = product;
    if (mixes) {
      Tensor factor = (s.stats[1] + s.eps).rsqrt() / -s.count(grad);
      if (s.weight.defined()) factor = factor * s.weight;
      result[kInput] =
          scaled_xhat(factor * product).addcmul_(of_a[kInput], spread(factor * of_g[kSums][1]));
      of_g_factor = factor * of_a[kSums][1];
      add_to(of_g_factor, b);
    }
    at_g = s.weight.defined() ? of_a[kInput].mul_(spread(s.weight)) : of_a[kInput];
  }
  g.reset();
  if (of_g_factor.defined()) {
    result[kInput] = mixes ? result[kInput].addcmul_(of_g[kInput], spread(of_g_factor))
                           : of_g[kInput].mul_(spread(of_g_factor));
  }
  if (b.defined()) add_to(at_g, scaled_xhat(b));
  if (!at_g.defined()) at_g = at::zeros_like(grad);
  if (c.defined()) at_g.add_(spread(c));
  add_to(at_g, e);

  if (!needs_argument(s.activation)) {  // Then g is `grad` times constants.
    result[kSums] = s.gradients(at_g, only({kResidual}))[kResidual];
    return result;
  }
  Saved linear = s, curved = s;
  linear.activation = kIdentity, linear.slopes.reset();
  std::array<Tensor, 3> sources{grad, apply(linear), s.slopes};
  {
    const c10::AutoGradMode recording(true);
    for (Tensor& each : sources) each = as_source(each);
    curved.slopes = sources[2];
    const auto [dz, dslopes] = curved.through_activation(s.selected(sources[0]), sources[1]);
    sources = differentiate({dz, dslopes}, {s.selected(at_g), of_slopes}, sources, false);
  }
  result[kSums] = sources[0], result[kSlopes] = sources[2];
  if (!sources[1].defined()) return result;
  const Gradients through_z = linear.gradients(
      sources[1], {true, s.weight.defined(), s.bias.defined(), s.residual.defined()});
  for (const Result each : {kInput, kWeight, kBias, kResidual})
    add_to(result[each], through_z[each]);
  return result;
}

}  // namespace

bool is_ordinary_gradient(const Tensor& grad) {
  return !has_tangent(grad) && !is_traced(grad) && !torch_private::is_transformed(grad);
}

Gradients second_gradients(Saved saved, Tensor grad, Gradients of_results) {
  const auto is_ordinary = [](const Tensor& t) { return !t.defined() || is_ordinary_gradient(t); };
  if (saved.group_size || c10::GradMode::is_enabled() ||
      !std::all_of(of_results.begin(), of_results.end(), is_ordinary)) {
    return by_autograd(saved, grad, of_results);
  }
  const auto type = compute_type(grad.scalar_type());  // So that each result is rounded once.
  for (Tensor* full : {&saved.input, &saved.residual, &grad, &of_results[kInput]}) {
    if (full->defined()) *full = full->to(type);
  }
  return on_kernels(saved, grad, of_results);
}

}  // namespace dnnl_norm
