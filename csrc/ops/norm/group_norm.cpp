// The public group_norm and instance_norm operators, and their form for eager mode.
#include "ops/norm/group_norm.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>

#include "ops/checks.h"
#include "ops/copy.h"
#include "ops/norm/autograd.h"
#include "ops/norm/counter.h"
#include "ops/registration.h"

namespace dnnl_norm {
namespace {

// One call. InstanceNorm has no `num_groups`, and only it may have running statistics.
struct GroupCall {
  Transform transform;
  const Tensor& input;
  std::optional<int64_t> num_groups;
  Tensor running_mean = {}, running_var = {};
  bool use_input_stats = true;
  double momentum = 0;

  c10::SymInt positions() const {
    c10::SymInt count = 1;
    for (int64_t axis = 2; axis < input.dim(); ++axis) count *= input.sym_size(axis);
    return count;
  }

  void check() const {
    check_norm_rank(input);
    check_floating(input, "input");
    check_groups();
    for (const auto& [vector, name] : {std::pair{&transform.weight, "weight"},
                                       {&transform.bias, "bias"},
                                       {&running_mean, "running_mean"},
                                       {&running_var, "running_var"}}) {
      check_channel_vector(*vector, name, input);
      check_parameter_dtype(*vector, name, input);
    }
    transform.check(input);
    TORCH_CHECK_VALUE(running_mean.defined() == running_var.defined(),
                      "expected running_mean and running_var together, but one is None");
    TORCH_CHECK(
        use_input_stats || running_mean.defined(),
        "expected running_mean and running_var when use_input_stats is False, but got None");
    TORCH_CHECK_VALUE(std::isfinite(momentum), "expected momentum to be finite, but got ",
                      momentum);
    for (const Tensor* running : {&running_mean, &running_var}) {
      TORCH_CHECK(!is_differentiated(*running),
                  "expected the running statistics not to require grad");
      if (running->defined() && use_input_stats && !is_traced(*running) && !running->is_meta()) {
        check_writable_vector(*running, "the running statistics");
        TORCH_CHECK(!running->is_inference() || c10::InferenceMode::is_enabled(),
                    "expected the running statistics not to be inference tensors");
        if (running == &running_var) check_running_pair(running_mean, running_var);
      }
    }
  }

  void check_running_apart_from_input() const {
    for (const Tensor* running : {&running_mean, &running_var}) {
      if (!running->defined() || !running->is_alias_of(input)) continue;
      TORCH_CHECK(input.is_non_overlapping_and_dense(),
                  "expected the running statistics not to share memory with the input");
      check_disjoint(*running, "the running statistics", input, "input");
    }
  }

  void check_groups() const {
    if (!num_groups) {
      TORCH_CHECK_VALUE(!use_input_stats || !TORCH_GUARD_OR_FALSE(positions().sym_eq(1)),
                        "Expected more than 1 spatial element when training, got input size ",
                        input.sym_sizes());
      return;
    }
    TORCH_CHECK(*num_groups > 0, "expected num_groups to be positive, but got ", *num_groups);
    TORCH_CHECK(expect((input.sym_size(1) % *num_groups).sym_eq(0)),
                "expected the number of channels to be divisible by num_groups, but got shape ",
                input.sym_sizes(), " and num_groups=", *num_groups);
    TORCH_CHECK_VALUE(!TORCH_GUARD_OR_FALSE(input.sym_numel().sym_eq(*num_groups)),
                      "Expected more than 1 value per channel when training, got input size ",
                      input.sym_sizes());
  }

  // As (N, C), in the type that the kernels compute in.
  Tensor for_each_cell(const Tensor& values, const char* name) const {
    if (!values.defined()) return values;
    check_device(values, name, input);
    check_floating(values, name);
    c10::SmallVector<c10::SymInt, 5> shape(std::max<int64_t>(values.dim(), 2), 1);
    shape[0] = input.sym_size(0), shape[1] = input.sym_size(1);
    TORCH_CHECK(has_shape(values, shape), "expected ", name, " to have shape [", shape[0], ", ",
                shape[1], "], or that with trailing axes of size 1, but got ", values.sym_sizes());
    return values.reshape_symint({shape[0], shape[1]}).to(compute_type(input.scalar_type()));
  }

  // The scale and the shift only change each cell's weight and bias, and autograd follows that.
  // Both those products and the norm's node save their operands. Each operand that stock would not
  // save is copied first, since the program is free to overwrite it.
  void prepare_parameters(const OptionalTensor& sample_scale, const OptionalTensor& sample_shift) {
    Tensor scale = for_each_cell(or_undefined(sample_scale), "sample_scale");
    const Tensor shift = for_each_cell(or_undefined(sample_shift), "sample_shift");
    Tensor &weight = transform.weight, &bias = transform.bias;
    // Only then does stock's norm have a node, and its product with the scale save the scale.
    const bool norm_records = wants_grad(input) || wants_grad(weight) || wants_grad(bias);
    // Stock's InstanceNorm saves a repeated weight, and never the caller's.
    if (wants_grad(scale) || (norm_records ? !num_groups : wants_grad(shift))) {
      weight = own_copy(weight, "weight");
    }
    if (wants_grad(scale)) bias = own_copy(bias, "bias");
    if (!norm_records && (wants_grad(scale) || wants_grad(shift))) {
      scale = own_copy(scale, "sample_scale");
    }
    if (scale.defined()) {
      weight = (weight.defined() ? scale * weight : scale).contiguous();
      if (bias.defined()) bias = (scale * bias).contiguous();
    }
    if (shift.defined()) bias = (bias.defined() ? shift + bias : shift).contiguous();
  }

  // Stock's rule: they follow the average over the samples.
  void update_running(const Tensor& stats) const {
    const c10::AutoGradMode recording(false);
    const Tensor average = stats.view_symint({2, input.sym_size(0), input.sym_size(1)}).mean(1);
    const Tensor unbiased = average[1] * positions() / (positions() - 1);
    // First, since one tensor may stand for both.
    const Tensor variance = running_var.to(at::kDouble) * (1 - momentum) + unbiased * momentum;
    running_mean.copy_(running_mean.to(at::kDouble) * (1 - momentum) + average[0] * momentum);
    running_var.copy_(variance);
  }

  Tensor run(const OptionalTensor& sample_scale, const OptionalTensor& sample_shift,
             bool inplace = false, bool exact_hooks = false) {
    check_norm_rank(input);
    transform.fit_epilogue(input);
    check();
    if (inplace && use_input_stats) check_running_apart_from_input();
    prepare_parameters(sample_scale, sample_shift);
    const int64_t size =
        num_groups ? input.sym_size(1).guard_int(__FILE__, __LINE__) / *num_groups : 1;
    transform.group_size = std::max<int64_t>(size, 1);
    OptionalTensor mean, variance;
    if (!use_input_stats) {
      mean = running_mean.repeat_symint({input.sym_size(0)});
      variance = running_var.repeat_symint({input.sym_size(0)});
    }
    const bool updates = use_input_stats && running_mean.defined() &&
                         !TORCH_GUARD_OR_FALSE(input.sym_numel().sym_eq(0));
    Settings settings{mean, variance, use_input_stats, 0, inplace};
    settings.exact_hooks = exact_hooks;
    auto [output, stats, workspace] = differentiable_forward(transform, input, settings, updates);
    if (updates) update_running(stats);
    return output;
  }
};

Tensor group_norm(const Tensor& input, int64_t num_groups, const OptionalTensor& weight,
                  const OptionalTensor& bias, double eps, ActivationName activation, double slope,
                  const OptionalTensor& residual, const OptionalTensor& slopes,
                  const OptionalTensor& sample_scale, const OptionalTensor& sample_shift) {
  GroupCall call{Transform::of(weight, bias, residual, eps, activation, slope, slopes, {}), input,
                 num_groups};
  return call.run(sample_scale, sample_shift);
}

Tensor instance_norm(const Tensor& input, const OptionalTensor& running_mean,
                     const OptionalTensor& running_var, const OptionalTensor& weight,
                     const OptionalTensor& bias, bool use_input_stats, double momentum, double eps,
                     ActivationName activation, double slope, const OptionalTensor& residual,
                     const OptionalTensor& slopes, const OptionalTensor& sample_scale,
                     const OptionalTensor& sample_shift) {
  return group_norm_eager(Transform::of(weight, bias, residual, eps, activation, slope, slopes, {}),
                          input, {}, running_mean, running_var, use_input_stats, momentum,
                          sample_scale, sample_shift, false, false);
}

Tensor group_accepts_as_length(const Tensor& input, std::optional<int64_t> num_groups,
                               const OptionalTensor& running_mean,
                               const OptionalTensor& running_var, const OptionalTensor& weight,
                               const OptionalTensor& bias, bool use_input_stats, double momentum,
                               double eps) {
  TORCH_CHECK(input.defined(), "expected input to be a tensor, but got None");
  return at::empty({group_norm_accepts(input, num_groups, running_mean, running_var, weight, bias,
                                       use_input_stats, momentum, eps)},
                   input.options());
}

}  // namespace

Tensor group_norm_eager(const Transform& transform, const Tensor& input,
                        std::optional<int64_t> num_groups, const OptionalTensor& running_mean,
                        const OptionalTensor& running_var, bool use_input_stats, double momentum,
                        const OptionalTensor& sample_scale, const OptionalTensor& sample_shift,
                        bool inplace, bool exact_hooks) {
  TORCH_CHECK_VALUE(!num_groups || !or_undefined(running_mean).defined(),
                    "expected running statistics only without num_groups");
  TORCH_CHECK_VALUE(!transform.mask.defined() && !transform.group_size,
                    "expected neither a mask nor a group_size");
  GroupCall call{
      transform,       input,   num_groups, or_undefined(running_mean), or_undefined(running_var),
      use_input_stats, momentum};
  Tensor output = call.run(sample_scale, sample_shift, inplace, exact_hooks);
  return output.is_same(input) ? Tensor() : output;
}

bool group_norm_accepts(const Tensor& input, std::optional<int64_t> num_groups,
                        const OptionalTensor& running_mean, const OptionalTensor& running_var,
                        const OptionalTensor& weight, const OptionalTensor& bias,
                        bool use_input_stats, double momentum, double eps) {
  try {
    const GroupCall call{Transform::of(weight, bias, {}, eps, {}, 0, {}, {}),
                         input,
                         num_groups,
                         or_undefined(running_mean),
                         or_undefined(running_var),
                         use_input_stats,
                         momentum};
    call.check();
    check_forward(call.transform, input, call.running_mean, call.running_var, std::nullopt);
    return std::isfinite(eps) && !TORCH_GUARD_OR_FALSE(input.sym_numel().sym_eq(0));
  } catch (const c10::Error&) {
    return false;
  }
}

TORCH_LIBRARY_FRAGMENT(dnnl_norm, m) {
  const std::string epilogue =
      "float eps=1e-05, str? activation=None, float negative_slope=0.01, Tensor? residual=None, "
      "Tensor? slopes=None, Tensor? sample_scale=None, Tensor? sample_shift=None) -> Tensor";
  define(m,
         "group_norm(Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None, " +
             epilogue,
         Use::kAnywhere);
  define(m,
         "instance_norm(Tensor input, Tensor(a!)? running_mean=None, Tensor(b!)? running_var=None, "
         "Tensor? weight=None, Tensor? bias=None, bool use_input_stats=True, float momentum=0.1, " +
             epilogue,
         Use::kAnywhere);
  define(m,
         c10::str(
             "_group_norm_eager(Tensor(c!) input, int? num_groups, Tensor(a!)? running_mean, "
             "Tensor(b!)? running_var, bool use_input_stats, float momentum, Tensor? sample_scale, "
             "Tensor? sample_shift, bool inplace, bool exact_hooks, ",
             Transform::kSchema, ") -> Tensor"),
         Use::kEagerOnly);
  define(m,
         "_group_norm_accepts(Tensor input, int? num_groups, Tensor? running_mean, Tensor? "
         "running_var, "
         "Tensor? weight, Tensor? bias, bool use_input_stats, float momentum, float eps) -> Tensor",
         Use::kAnywhere);
}

TORCH_LIBRARY_IMPL(dnnl_norm, CompositeImplicitAutograd, m) {
  m.impl("group_norm", group_norm);
  m.impl("instance_norm", instance_norm);
  m.impl("_group_norm_eager", Operator<group_norm_eager>::kernel);
  m.impl("_group_norm_accepts", group_accepts_as_length);
}

}  // namespace dnnl_norm
