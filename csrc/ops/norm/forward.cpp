// The norms' forward operators. The kernels run in the layout of the output.
#include <ATen/ops/empty.h>

#include "ops/context.h"
#include "ops/dispatch.h"
#include "ops/kernel_arguments.h"
#include "ops/norm/counter.h"
#include "ops/norm/operators.h"
#include "ops/overlap.h"
#include "ops/registration.h"

namespace dnnl_norm {
namespace {

struct Forward {
  const Tensor &input, &mean, &variance;
  std::optional<double> momentum;  // If there is one, `mean` and `variance` are running statistics.
  const Transform& transform;
  bool for_backward;
  Tensor output = {}, stats = {}, workspace = {}, counter = {};
  bool cumulative = false;
  bool as_row = false;  // `stats` is flat, and starts with the count of a channel's values.

  bool keeps_bits() const { return for_backward && is_gated(transform.activation); }

  void check() const {
    check_norm_rank(input);
    if (input.scalar_type() != at::kChar || !mean.defined() || momentum || for_backward ||
        !takes_int8(transform.activation)) {
      check_floating(input, "input");
    }
    TORCH_CHECK_VALUE(mean.defined() == variance.defined() && (mean.defined() || !momentum),
                      "expected running_mean and running_var together, but one is None");
    transform.check(input);
    transform.check_statistic(mean, "running_mean", input);
    transform.check_statistic(variance, "running_var", input);
    TORCH_CHECK_VALUE(!momentum || !transform.group_size, "expected no momentum with a group_size");
    TORCH_CHECK_VALUE(!momentum || std::isfinite(*momentum),
                      "expected momentum to be finite, but got ", *momentum);
    TORCH_CHECK_VALUE(momentum || !counter.defined(), "expected a counter only with a momentum");
    check_counter(counter, cumulative, input);
  }

  void allocate_saved() {
    if (as_row) {
      stats = at::empty_symint({1 + 2 * input.sym_size(1)}, input.options().dtype(at::kDouble));
    } else if (for_backward) {
      stats = transform.new_stats(input);
    }
    if (keeps_bits()) {
      workspace = at::empty_symint({workspace_size(input)}, input.options().dtype(at::kByte));
    }
  }

  // `x` and `addend` are what the kernels will read as the input and the residual.
  void check_running(const Tensor& x, const Tensor& addend) const {
    for (const auto& [running, name] :
         {std::pair{&mean, "running_mean"}, {&variance, "running_var"}}) {
      check_writable_vector(*running, name);
      transform.check_apart_from(*running, name);
      check_disjoint(*running, name, x, "input");
      check_disjoint(*running, name, addend, "residual");
    }
    check_running_pair(mean, variance);
  }

  void run(const Layout& preferred, bool output_is_new) {
    allocate_saved();
    if (input.is_meta()) return;
    if (input.numel() == 0) {
      if (stats.defined()) stats.zero_();
      if (workspace.defined()) workspace.zero_();
      if (counter.defined()) counter.add_(1);
      return;
    }
    DeviceContext context(input.device());
    const auto contiguous =
        transform.other_layout(input, preferred, keeps_bits(), context.backend());
    const Layout& layout = contiguous ? *contiguous : preferred;
    NormForward args{};
    const Tensor mask = transform.describe(args, input, layout);
    const Tensor x = layout.arrange(input, "input");
    const Tensor addend = layout.arrange(transform.residual, "residual");
    check_storage(mean, "running_mean");
    check_storage(variance, "running_var");
    if (!output_is_new) {
      check_storage(output, "output");
      check_same_or_disjoint(output, "output", x, "input");
      check_same_or_disjoint(output, "output", addend, "residual");
      check_disjoint(output, "output", mean, "running_mean");
      check_disjoint(output, "output", variance, "running_var");
      transform.check_apart_from(output, "output");
    }
    if (momentum) {
      TORCH_CHECK_VALUE(args.shape.per_channel() > 1 || mask.defined(),
                        "Expected more than 1 value per channel ", "when training, got input size ",
                        input.sizes());
      check_running(x, addend);
      begin_updating(mean);
      begin_updating(variance);
      args.momentum = *momentum;
      args.counter = begin_counting(counter, cumulative);
    }
    if (!output_is_new) begin_writing(output);
    (momentum ? args.running_mean : args.mean) = channel_vector(mean, "running_mean");
    (momentum ? args.running_variance : args.variance) = channel_vector(variance, "running_var");
    const Tensor y = layout.stand_in(output);
    args.output = mutable_data_or_null(y);
    args.input = x.const_data_ptr();
    args.residual = data_or_null(addend);
    args.stats = for_backward ? stats.mutable_data_ptr<double>() : nullptr;
    if (as_row) args.count = args.stats++;
    if (keeps_bits()) {
      args.workspace = workspace.mutable_data_ptr<uint8_t>();
      args.order_tag = layout.axis_order().tag;
    }
    context.backend().norm_forward(context, args);
    if (!y.is_same(output)) output.copy_(y);
  }

  ForwardResults into_new_output() && {
    check();
    const Layout layout(input);
    output = layout.allocate();
    run(layout, true);
    return {std::move(output), std::move(stats), std::move(workspace)};
  }
};

Tensor norm_stats(const Tensor& input, const OptionalTensor& mask) {
  const Tensor none;
  Transform transform{};
  transform.mask = or_undefined(mask);
  Forward call{input, none, none, std::nullopt, transform, true};
  call.as_row = true;
  call.check();
  call.run(Layout(input), true);
  return call.stats;
}

std::tuple<Tensor, Tensor> norm_apply(const Transform& transform, const Tensor& input,
                                      const Tensor& stats) {
  check_norm_rank(input);
  transform.check_stats(stats, input);
  auto [output, unused, workspace] = norm_forward(transform, input, stats[0], stats[1], true);
  return {std::move(output), std::move(workspace)};
}

}  // namespace

void check_forward(const Transform& transform, const Tensor& input, const Tensor& mean,
                   const Tensor& variance, std::optional<double> momentum) {
  const Forward call{input, mean, variance, momentum, transform, false};
  call.check();
  if (is_traced(input)) {  // It has no addresses, and a compiler orders writes by whole storages.
    if (!momentum) return;
    for (const Tensor* running : {&mean, &variance}) {
      TORCH_CHECK_VALUE(!TORCH_GUARD_OR_FALSE(running->sym_stride(0).sym_eq(0)),
                        "expected the running statistics not to be expanded");
      for (const Tensor* other : {&input, &transform.weight, &transform.bias, &mean}) {
        TORCH_CHECK_VALUE(other == running || !other->defined() || !other->is_alias_of(*running),
                          "expected the running statistics to have storages of their own");
      }
    }
    return;
  }
  for (const Tensor* each : {&input, &mean, &variance, &transform.weight, &transform.bias}) {
    check_storage(*each, "an argument");
  }
  if (momentum) call.check_running(input.is_non_overlapping_and_dense() ? input : Tensor(), {});
}

ForwardResults norm_forward(const Transform& transform, const Tensor& input,
                            const OptionalTensor& mean, const OptionalTensor& variance,
                            bool for_backward) {
  return Forward{input, or_undefined(mean), or_undefined(variance), {}, transform, for_backward}
      .into_new_output();
}

ForwardResults norm_update(const Transform& transform, const Tensor& input,
                           const Tensor& running_mean, const Tensor& running_var, double momentum,
                           bool for_backward) {
  return Forward{input, running_mean, running_var, momentum, transform, for_backward}
      .into_new_output();
}

ForwardResults norm_forward_into(const Transform& transform, const OptionalTensor& output,
                                 const Tensor& input, const OptionalTensor& mean,
                                 const OptionalTensor& variance, std::optional<double> momentum,
                                 const OptionalTensor& counter, bool cumulative,
                                 bool for_backward) {
  Forward call{input,    or_undefined(mean), or_undefined(variance),
               momentum, transform,          for_backward};
  call.counter = or_undefined(counter), call.cumulative = cumulative;
  if (!or_undefined(output).defined()) return std::move(call).into_new_output();
  call.check();
  check_alike(*output, "output", input);
  check_dense(*output, "output");
  call.output = *output;
  call.run(Layout(*output), false);
  return {Tensor(), std::move(call.stats), std::move(call.workspace)};
}

TORCH_LIBRARY_FRAGMENT(dnnl_norm, m) {
  const std::string transform = Transform::kSchema;
  const std::string rest = "bool for_backward, " + transform + ") -> (Tensor, Tensor, Tensor)";
  // Given statistics are constants.
  define_kernel(m, "_norm_forward(Tensor input, Tensor? mean, Tensor? variance, " + rest,
                Operator<norm_forward>::kernel, Derivative::kRegisteredApart);
  define_kernel(m,
                "_norm_update(Tensor input, Tensor(a!) running_mean, Tensor(b!) running_var, "
                "float momentum, " +
                    rest,
                Operator<norm_update>::kernel, Derivative::kRegisteredApart);
  // It returns the output only if it is given none. With a momentum, `mean` and `variance` are
  // running statistics to update, and there may be a counter to advance.
  define_kernel(m,
                "_norm_forward_into(Tensor(c!)? output, Tensor input, Tensor(a!)? mean, "
                "Tensor(b!)? variance, float? momentum, Tensor(d!)? counter, bool cumulative, " +
                    rest,
                Operator<norm_forward_into>::kernel);
  // Returns a row for _norm_merge.
  define_kernel(m, "_norm_stats(Tensor input, Tensor? mask=None) -> Tensor", norm_stats);
  // Returns the output and the workspace. Only its caller knows how `stats` depends on the input.
  define_kernel(m, "_norm_apply(Tensor input, Tensor stats, " + transform + ") -> (Tensor, Tensor)",
                Operator<norm_apply>::kernel);
}

}  // namespace dnnl_norm
