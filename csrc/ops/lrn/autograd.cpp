// The differentiable lrn operator.
#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "ops/dispatch.h"
#include "ops/lrn/operators.h"
#include "ops/registration.h"

namespace dnnl_norm {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

Tensor window_sum(Tensor values, const LrnWindow& window, int64_t before, int64_t after) {
  for (int64_t axis = window.first_axis; axis <= window.last_axis; ++axis) {
    std::vector<int64_t> padding(2 * (values.dim() - axis));
    const int64_t low = padding[padding.size() - 2] = std::min(before, values.size(axis) - 1);
    const int64_t high = padding.back() = std::min(after, values.size(axis) - 1);
    values = at::constant_pad_nd(values, padding).unfold(axis, low + high + 1, 1).sum(-1);
  }
  return values;
}

// The input's gradient from ATen operators, for create_graph=True and forward-mode AD.
Tensor differentiable_gradient(const Tensor& grad, const Tensor& input, const LrnWindow& w) {
  if (input.numel() == 0) return grad * input;
  const Tensor x = input.to(compute_type(input.scalar_type()));
  const Tensor denominator = w.k + w.alpha * window_sum(x * x, w, w.before, w.after);
  const Tensor scaled = grad * denominator.pow(-w.beta);
  const Tensor shares = window_sum(scaled * (x / denominator), w, w.after, w.before);
  return scaled - 2 * w.alpha * w.beta * x * shares;
}

class LrnFunction : public torch::autograd::Function<LrnFunction> {
 public:
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* ctx, const Tensor& input, int64_t size, double alpha,
                        double beta, double k, int64_t algorithm, std::string_view convention) {
    ctx->set_materialize_grads(false);
    ctx->save_for_backward({input});
    auto& data = ctx->saved_data;
    data["window"] = std::vector<int64_t>{size, algorithm};
    data["alpha"] = alpha;
    data["beta"] = beta;
    data["k"] = k;
    data["convention"] = std::string(convention);
    return run(input, size, alpha, beta, k, algorithm, convention);
  }

  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    variable_list result(7);
    if (!grads[0].defined()) return result;
    Tensor input = ctx->get_saved_variables()[0];
    if (input.dtype() != grads[0].dtype()) input = input.type_as(grads[0]);  // A hook has cast it.
    const auto& data = ctx->saved_data;
    const std::vector<int64_t> window = data.at("window").toIntVector();
    const int64_t size = window[0], algorithm = window[1];
    const double alpha = data.at("alpha").toDouble(), beta = data.at("beta").toDouble();
    const double k = data.at("k").toDouble();
    const std::string_view convention = data.at("convention").toStringRef();
    result[0] = c10::GradMode::is_enabled() || has_tangent(grads[0])
                    ? differentiable_gradient(grads[0], input,
                                              {input, size, alpha, beta, k, algorithm, convention})
                    : call_operator<lrn_backward>("dnnl_norm::_lrn_backward", grads[0], input, size,
                                                  alpha, beta, k, algorithm, convention);
    return result;
  }

  static Tensor run(const Tensor& input, int64_t size, double alpha, double beta, double k,
                    int64_t algorithm, std::string_view convention) {
    return call_operator<lrn_forward>("dnnl_norm::_lrn_forward", input, size, alpha, beta, k,
                                      algorithm, convention);
  }
};

Tensor lrn(const Tensor& input, int64_t size, double alpha, double beta, double k,
           int64_t algorithm, std::string_view convention) {
  return is_differentiated(input)
             ? LrnFunction::apply(input, size, alpha, beta, k, algorithm, convention)
             : LrnFunction::run(input, size, alpha, beta, k, algorithm, convention);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(dnnl_norm, m) {
  define(m, std::string("lrn(") + kLrnSchema + ") -> Tensor", Use::kAnywhere);
  m.impl("lrn", torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, lrn));
  // A traced graph holds this one, and may be differentiated.
  m.impl("_lrn_forward", torch::dispatch(c10::DispatchKey::Autograd, lrn));
}

}  // namespace dnnl_norm
