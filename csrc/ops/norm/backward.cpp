// The norms' backward operators. The kernels run in the layout of `grad_input`, of `strides` if
// those are given, or else of the input. Any is right, and forward's is the quickest.
#include <ATen/ops/empty.h>

#include "ops/context.h"
#include "ops/kernel_arguments.h"
#include "ops/norm/operators.h"
#include "ops/overlap.h"
#include "ops/registration.h"

namespace dnnl_norm {
namespace {

// On a GPU the host cannot look, and the kernels only keep within the workspace.
void check_tag(const Tensor& workspace, const AxisOrder& order, int64_t numel) {
  if (!workspace.is_cpu()) return;
  const uint64_t tag = read_tag(workspace.const_data_ptr<uint8_t>(), numel);
  if (order.matches(tag)) return;
  unsigned seen = 0;
  for (int place = 0; place < order.axes; ++place) seen |= 1u << AxisOrder::axis_at(tag, place);
  TORCH_CHECK_VALUE(seen && seen == (1u << order.axes) - 1,
                    "expected the workspace that forward wrote ",
                    "for this shape, but its last bytes name no order of the axes");
}

struct Backward {
  const Tensor &grad_output, &input, &stats, &workspace;
  const Transform& transform;
  bool frozen;
  Wanted wanted;
  Tensor grad_input = {}, grad_weight = {}, grad_bias = {}, grad_residual = {}, grad_slopes = {};
  Tensor rank_sums = {}, count = {};  // Of all ranks, in place of this one's own.
  Tensor own_sums = {};               // Receives this rank's, in float64.

  const Tensor& like() const { return input.defined() ? input : grad_output; }

  void check() const {
    check_norm_rank(like());
    check_floating(like(), "input");
    TORCH_CHECK(grad_output.defined() && stats.defined(),
                "expected grad_output and stats to be tensors, but got None");
    TORCH_CHECK_VALUE(input.defined() || (frozen && !wanted[kWeight] && !wanted[kSums] &&
                                          !needs_argument(transform.activation)),
                      "expected the input, which these gradients depend on, but got None");
    check_alike(grad_output, "grad_output", like());
    transform.check(like());
    transform.check_stats(stats, like());
    TORCH_CHECK_VALUE(!transform.group_size || !(wanted[kSums] || rank_sums.defined()),
                      "expected no sums with a group_size");
    TORCH_CHECK_VALUE(!wanted[kSlopes] || transform.slopes.defined(),
                      "expected slopes for their gradient, but got None");
    if (rank_sums.defined() || count.defined()) check_ranks();
    if (!is_gated(transform.activation)) return;
    TORCH_CHECK_VALUE(workspace.defined(), "expected the workspace from forward, but got None");
    check_device(workspace, "workspace", like());
    TORCH_CHECK_VALUE(workspace.scalar_type() == at::kByte && workspace.dim() == 1 &&
                          expect(workspace.sym_size(0).sym_ge(workspace_size(like()))),
                      "expected workspace to be a uint8 vector of at least ",
                      workspace_size(like()), " elements, but got ", workspace.scalar_type(),
                      workspace.sym_sizes());
  }

  void check_ranks() const {
    TORCH_CHECK_VALUE(rank_sums.defined() && count.defined(),
                      "expected rank_sums and count together, but one is None");
    check_device(rank_sums, "rank_sums", like());
    check_device(count, "count", like());
    TORCH_CHECK(rank_sums.scalar_type() == at::kDouble && rank_sums.dim() == 3 &&
                    expect(rank_sums.sym_size(0).sym_gt(0)) &&
                    has_shape(rank_sums, {rank_sums.sym_size(0), 2, like().sym_size(1)}),
                "expected rank_sums to be float64 with shape (ranks, 2, channels), but got ",
                rank_sums.scalar_type(), rank_sums.sym_sizes());
    TORCH_CHECK(count.scalar_type() == at::kDouble && count.dim() == 0,
                "expected count to be a float64 scalar, but got ", count.scalar_type(),
                count.sym_sizes());
  }

  Tensor new_parameter_grad(const Tensor& parameter) const {
    if (parameter.defined()) return at::empty_symint(parameter.sym_sizes(), parameter.options());
    const auto type = compute_type(like().scalar_type());
    return at::empty_symint({like().sym_size(1)}, like().options().dtype(type));
  }

  // Into `grad_input`, if that is defined.
  BackwardResults run(const Layout& layout) && {
    const bool grad_input_is_new = !grad_input.defined();
    if (wanted[kInput] && grad_input_is_new) grad_input = layout.allocate();
    if (wanted[kWeight]) grad_weight = new_parameter_grad(transform.weight);
    if (wanted[kBias]) grad_bias = new_parameter_grad(transform.bias);
    if (wanted[kResidual]) grad_residual = layout.allocate();
    if (wanted[kSums]) own_sums = transform.new_stats(like());
    if (wanted[kSlopes]) {  // For each channel, though they may share one slope.
      grad_slopes = at::empty_symint({like().sym_size(1)}, like().options().dtype(at::kDouble));
    }
    run_kernels(layout, grad_input_is_new);
    if (wanted[kSlopes]) {
      const bool shared = TORCH_GUARD_OR_FALSE(transform.slopes.sym_size(0).sym_eq(1));
      grad_slopes = (shared ? grad_slopes.sum(0, true) : grad_slopes).to(transform.slopes.dtype());
    }
    return {grad_input_is_new ? std::move(grad_input) : Tensor(),
            std::move(grad_weight),
            std::move(grad_bias),
            std::move(grad_residual),
            std::move(grad_slopes),
            std::move(own_sums)};
  }

  void run_kernels(const Layout& preferred, bool grad_input_is_new) {
    if (like().is_meta()) return;
    if (like().numel() == 0) {
      for (const Tensor* sums : {&grad_weight, &grad_bias, &grad_slopes, &own_sums}) {
        if (sums->defined()) sums->zero_();
      }
      return;
    }
    const bool gated = is_gated(transform.activation);
    DeviceContext context(like().device());
    const auto contiguous = transform.other_layout(like(), preferred, gated, context.backend());
    const Layout& layout = contiguous ? *contiguous : preferred;
    NormBackward args{};
    const Tensor mask = transform.describe(args, like(), layout);
    args.mean = channel_vector(stats, "stats", 0);
    args.variance = channel_vector(stats, "stats", 1);
    check_storage(workspace, "workspace");
    check_storage(rank_sums, "rank_sums");
    check_storage(count, "count");
    const Tensor x = layout.arrange(input, "input");
    const Tensor dx = layout.stand_in(grad_input), dresidual = layout.stand_in(grad_residual);
    // A gradient that must be copied anyway goes straight to where its result will be.
    const Tensor dy = layout.arrange(grad_output, "grad_output", grad_input_is_new ? dx : Tensor());
    const Tensor addend = needs_argument(transform.activation)
                              ? layout.arrange(transform.residual, "residual")
                              : Tensor();
    const Tensor bits = gated ? workspace.contiguous() : Tensor();
    if (gated) {
      args.order = layout.axis_order();
      check_tag(bits, args.order, dy.numel());
    }
    const Tensor sums = rank_sums.defined() ? rank_sums.contiguous() : Tensor();
    if (!grad_input_is_new) {
      check_storage(grad_input, "grad_input");
      check_same_or_disjoint(grad_input, "grad_input", dy, "grad_output");
      check_disjoint(grad_input, "grad_input", x, "input");
      check_disjoint(grad_input, "grad_input", addend, "residual");
      check_disjoint(grad_input, "grad_input", bits, "workspace");
      if (stats.is_non_overlapping_and_dense()) {
        check_disjoint(grad_input, "grad_input", stats, "stats");
      } else {
        for (const Tensor& row : stats.unbind())
          check_disjoint(grad_input, "grad_input", row, "stats");
      }
      transform.check_apart_from(grad_input, "grad_input");
      begin_writing(grad_input);
    }
    args.grad_input = mutable_data_or_null(dx);
    args.grad_residual = mutable_data_or_null(dresidual);
    args.grad_weight = parameter_vector(grad_weight, "grad_weight");
    args.grad_bias = parameter_vector(grad_bias, "grad_bias");
    args.grad_slopes = channel_vector(grad_slopes, "grad_slopes");
    args.input = data_or_null(x);
    args.residual = data_or_null(addend);
    args.grad_output = dy.const_data_ptr();
    args.workspace = static_cast<const uint8_t*>(data_or_null(bits));
    args.shared_grad_bias = channel_vector(own_sums, "sums", 0);
    args.shared_grad_weight = channel_vector(own_sums, "sums", 1);
    args.grad_means = static_cast<const double*>(data_or_null(sums));
    args.count = static_cast<const double*>(data_or_null(count));
    args.ranks = sums.defined() ? sums.size(0) : 0;
    args.frozen = frozen;
    context.backend().norm_backward(context, args);
    if (!dx.is_same(grad_input)) grad_input.copy_(dx);
    if (!dresidual.is_same(grad_residual)) grad_residual.copy_(dresidual);
  }
};

}  // namespace

BackwardResults norm_backward_into(const Transform& transform, const Tensor& grad_input,
                                   const Tensor& grad_output, const OptionalTensor& input,
                                   const Tensor& stats, const OptionalTensor& workspace,
                                   bool frozen, Wanted wanted) {
  Backward call{grad_output, or_undefined(input), stats, or_undefined(workspace), transform, frozen,
                wanted,      grad_input};
  call.check();
  TORCH_CHECK(grad_input.defined(), "expected grad_input to be a tensor, but got None");
  check_alike(grad_input, "grad_input", call.like());
  check_dense(grad_input, "grad_input");
  return std::move(call).run(Layout(grad_input));
}

BackwardResults norm_backward(const Transform& transform, const Tensor& grad_output,
                              const OptionalTensor& input, const Tensor& stats,
                              const OptionalTensor& workspace, bool frozen, Wanted wanted,
                              at::IntArrayRef strides, const OptionalTensor& rank_sums,
                              const OptionalTensor& count) {
  Backward call{grad_output, or_undefined(input), stats, or_undefined(workspace), transform, frozen,
                wanted};
  call.rank_sums = or_undefined(rank_sums), call.count = or_undefined(count);
  call.check();
  return std::move(call).run(Layout(call.like(), strides));
}

TORCH_LIBRARY_FRAGMENT(dnnl_norm, m) {
  const std::string saved =
      "Tensor grad_output, Tensor? input, Tensor stats, Tensor? workspace, bool frozen, "
      "bool[6] wanted, ";
  const std::string rest =
      Transform::kSchema + std::string(") -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
  // `rank_sums` holds each rank's sums, and `count` the values that they have in a channel.
  define_kernel(
      m, "_norm_backward(" + saved + "int[] strides, Tensor? rank_sums, Tensor? count, " + rest,
      Operator<norm_backward>::kernel);
  define_kernel(m, "_norm_backward_into(Tensor(a!) grad_input, " + saved + rest,
                Operator<norm_backward_into>::kernel);
}

}  // namespace dnnl_norm
