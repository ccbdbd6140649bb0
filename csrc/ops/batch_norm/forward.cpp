// BatchNorm's forward operators. The kernels run in the layout of the output.
#include <ATen/ops/empty.h>

#include "ops/batch_norm/counter.h"
#include "ops/batch_norm/operators.h"
#include "ops/context.h"
#include "ops/dispatch.h"
#include "ops/kernel_arguments.h"
#include "ops/overlap.h"
#include "ops/registration.h"

namespace dnnl_norm {
namespace {

struct Forward {
  const Tensor &input, &mean, &variance;
  std::optional<double> momentum;  // If there is one, `mean` and `variance` are running statistics.
  Transform transform;
  bool for_backward;
  Tensor output = {}, stats = {}, workspace = {}, counter = {};
  bool cumulative = false;
  bool as_row = false;  // `stats` is flat, and starts with the count of a channel's values.

  bool keeps_bits() const { return for_backward && transform.uses_workspace(); }

  void check() const {
    check_batch_norm_rank(input);
    if (input.scalar_type() != at::kChar || !mean.defined() || momentum || for_backward ||
        !takes_int8(transform.activation)) {
      check_floating(input, "input");
    }
    TORCH_CHECK_VALUE(mean.defined() == variance.defined() && (mean.defined() || !momentum),
                      "expected running_mean and running_var together, but one is None");
    check_channel_vector(mean, "running_mean", input);
    check_channel_vector(variance, "running_var", input);
    transform.check(input);
    TORCH_CHECK_VALUE(!momentum || std::isfinite(*momentum),
                      "expected momentum to be finite, but got ", *momentum);
  }

  void allocate_saved() {
    if (as_row) {
      stats = at::empty_symint({1 + 2 * input.sym_size(1)}, input.options().dtype(at::kDouble));
    } else {
      stats = for_backward ? new_channel_pair(input) : new_nothing(input);
    }
    workspace = at::empty_symint({keeps_bits() ? workspace_size(input) : 0},
                                 input.options().dtype(at::kByte));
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
      stats.zero_();
      workspace.zero_();
      if (counter.defined()) counter.add_(1);
      return;
    }
    std::optional<Layout> contiguous;
    if (keeps_bits() && preferred.has_too_many_axes()) contiguous = Layout::contiguous(input);
    const Layout& layout = contiguous ? *contiguous : preferred;
    DeviceContext context(input.device());
    BatchNormForward args{};
    transform.describe(args, input, layout);
    const Tensor mask = transform.describe_mask(args, layout);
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
      TORCH_CHECK_VALUE(args.shape.per_channel() > 1, "Expected more than 1 value per channel ",
                        "when training, got input size ", input.sizes());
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
    context.backend().batch_norm_forward(context, args);
    if (!y.is_same(output)) output.copy_(y);
  }

  std::tuple<Tensor, Tensor, Tensor> into_new_output() && {
    check();
    const Layout layout(input);
    output = layout.allocate();
    run(layout, true);
    return {std::move(output), std::move(stats), std::move(workspace)};
  }
};

const OptionalTensor kNone;

Tensor batch_norm_stats(const Tensor& input, const OptionalTensor& mask) {
  const Tensor none;
  Forward call{input, none, none, std::nullopt, {kNone, kNone, kNone, 0, std::nullopt, 0, mask},
               true};
  call.as_row = true;
  call.check();
  call.run(Layout(input), true);
  return call.stats;
}

std::tuple<Tensor, Tensor> batch_norm_masked(const Tensor& input, const Tensor& mask,
                                             const OptionalTensor& weight,
                                             const OptionalTensor& bias,
                                             const OptionalTensor& residual, double eps,
                                             ActivationName activation, double slope) {
  TORCH_CHECK(mask.defined(), "expected mask to be a tensor, but got None");
  const Tensor none;
  const OptionalTensor given = mask;
  Forward call{
      input, none, none, std::nullopt, {weight, bias, residual, eps, activation, slope, given},
      true};
  call.as_row = true;
  auto [output, row, unused] = std::move(call).into_new_output();
  return {std::move(output), std::move(row)};
}

std::tuple<Tensor, Tensor> batch_norm_apply(const Tensor& input, const Tensor& stats,
                                            const OptionalTensor& weight,
                                            const OptionalTensor& bias,
                                            const OptionalTensor& residual, double eps,
                                            ActivationName activation, double slope,
                                            const OptionalTensor& mask) {
  check_batch_norm_rank(input);
  check_channel_pair(stats, "stats", input);
  const Transform transform(weight, bias, residual, eps, activation, slope, mask);
  auto [output, unused, workspace] =
      Forward{input, stats[0], stats[1], std::nullopt, transform, true}.into_new_output();
  return {std::move(output), std::move(workspace)};
}

}  // namespace

void check_forward(const Tensor& input, const Tensor& mean, const Tensor& variance,
                   std::optional<double> momentum, const Transform& transform) {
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

std::tuple<Tensor, Tensor, Tensor> batch_norm_forward(
    const Tensor& input, const OptionalTensor& mean, const OptionalTensor& variance,
    const OptionalTensor& weight, const OptionalTensor& bias, const OptionalTensor& residual,
    double eps, ActivationName activation, double slope, bool for_backward) {
  const Transform transform(weight, bias, residual, eps, activation, slope);
  return Forward{input,        or_undefined(mean), or_undefined(variance),
                 std::nullopt, transform,          for_backward}
      .into_new_output();
}

std::tuple<Tensor, Tensor, Tensor> batch_norm_update(
    const Tensor& input, const Tensor& running_mean, const Tensor& running_var, double momentum,
    const OptionalTensor& weight, const OptionalTensor& bias, const OptionalTensor& residual,
    double eps, ActivationName activation, double slope, bool for_backward) {
  const Transform transform(weight, bias, residual, eps, activation, slope);
  return Forward{input, running_mean, running_var, momentum, transform, for_backward}
      .into_new_output();
}

std::tuple<OptionalTensor, Tensor, Tensor> batch_norm_track(
    const Tensor& input, const Tensor& running_mean, const Tensor& running_var, double momentum,
    const Tensor& counter, bool cumulative, const OptionalTensor& weight,
    const OptionalTensor& bias, const OptionalTensor& residual, double eps,
    ActivationName activation, double slope, bool for_backward, bool inplace) {
  const Transform transform(weight, bias, residual, eps, activation, slope);
  Forward call{input, running_mean, running_var, momentum, transform, for_backward};
  call.check();
  check_counter(counter, cumulative, input);
  call.counter = counter, call.cumulative = cumulative;
  if (inplace) check_dense(input, "input");
  const Layout layout(input);
  call.output = inplace ? input : layout.allocate();
  call.run(layout, !inplace);
  return {inplace ? std::nullopt : OptionalTensor(std::move(call.output)), std::move(call.stats),
          std::move(call.workspace)};
}

std::tuple<Tensor, Tensor> batch_norm_forward_into(
    const Tensor& output, const Tensor& input, const OptionalTensor& mean,
    const OptionalTensor& variance, std::optional<double> momentum, const OptionalTensor& weight,
    const OptionalTensor& bias, const OptionalTensor& residual, double eps,
    ActivationName activation, double slope, bool for_backward) {
  const Transform transform(weight, bias, residual, eps, activation, slope);
  Forward call{input, or_undefined(mean), or_undefined(variance), momentum, transform, for_backward,
               output};
  call.check();
  TORCH_CHECK(output.defined(), "expected output to be a tensor, but got None");
  check_alike(output, "output", input);
  check_dense(output, "output");
  call.run(Layout(output), false);
  return {call.stats, call.workspace};
}

TORCH_LIBRARY_FRAGMENT(dnnl_norm, m) {
  const std::string transform = Transform::kSchema, rest = transform + ", bool for_backward)";
  // Given statistics are constants.
  define_kernel(m,
                "_batch_norm_forward(Tensor input, Tensor? mean, Tensor? variance, " + rest +
                    " -> (Tensor, Tensor, Tensor)",
                batch_norm_forward, Derivative::kInAutogradFile);
  define_kernel(m,
                "_batch_norm_update(Tensor input, Tensor(a!) running_mean, Tensor(b!) running_var, "
                "float momentum, " +
                    rest + " -> (Tensor, Tensor, Tensor)",
                batch_norm_update, Derivative::kInAutogradFile);
  // As that, and counts the batch. The output is None if it has overwritten the input.
  define_kernel(
      m,
      "_batch_norm_track(Tensor(d!) input, Tensor(a!) running_mean, Tensor(b!) running_var, "
      "float momentum, Tensor(c!) counter, bool cumulative, " +
          transform + ", bool for_backward, bool inplace) -> (Tensor?, Tensor, Tensor)",
      batch_norm_track, Derivative::kNone, Use::kEagerOnly);
  // With a momentum, `mean` and `variance` are running statistics to update.
  define_kernel(m,
                "_batch_norm_forward_into(Tensor(c!) output, Tensor input, Tensor(a!)? mean, "
                "Tensor(b!)? variance, float? momentum, " +
                    rest + " -> (Tensor, Tensor)",
                batch_norm_forward_into);
  // Returns a row for _batch_norm_merge.
  define_kernel(m, "_batch_norm_stats(Tensor input, Tensor? mask=None) -> Tensor",
                batch_norm_stats);
  // Returns the output, and such a row for the positions that count.
  define_kernel(
      m, "_batch_norm_masked(Tensor input, Tensor mask, " + transform + ") -> (Tensor, Tensor)",
      batch_norm_masked);
  // Returns the output and the workspace. Only its caller knows how `stats` depends on the input.
  define_kernel(m,
                "_batch_norm_apply(Tensor input, Tensor stats, " + transform +
                    ", Tensor? mask=None) -> (Tensor, Tensor)",
                batch_norm_apply);
}

}  // namespace dnnl_norm
