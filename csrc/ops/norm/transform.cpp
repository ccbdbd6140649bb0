#include "ops/norm/transform.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include "ops/kernel_arguments.h"
#include "ops/overlap.h"

namespace dnnl_norm {

Activation parse_activation(ActivationName name) {
  if (!name) return kIdentity;
  for (int index = 1; index < Activations::kCount; ++index) {
    if (*name == Activations::kNames[index]) return static_cast<Activation>(index);
  }
  std::string known = "None";
  for (int index = 1; index < Activations::kCount; ++index) {
    known += c10::str(", '", Activations::kNames[index], "'");
  }
  TORCH_CHECK_VALUE(false, "expected activation to be one of ", known, ", but got '", *name, "'");
}

ActivationName activation_name(Activation activation) {
  if (activation == kIdentity) return std::nullopt;
  return Activations::kNames[static_cast<int>(activation)];
}

void check_norm_rank(const Tensor& input) {
  TORCH_CHECK(input.defined(), "expected input to be a tensor, but got None");
  TORCH_CHECK(input.dim() >= 2, "expected input to have at least 2 dimensions, (N, C, ...), ",
              "but got shape ", input.sym_sizes());
}

void check_channel_vector(const Tensor& vector, const char* name, const Tensor& input) {
  if (!vector.defined()) return;
  check_device(vector, name, input);
  check_floating(vector, name);
  TORCH_CHECK(has_shape(vector, {input.sym_size(1)}), "expected ", name, " to have shape [",
              input.sym_size(1), "], a value per channel, but got ", vector.sym_sizes());
}

void check_parameter_dtype(const Tensor& parameter, const char* name, const Tensor& input) {
  if (!parameter.defined()) return;
  const auto own = input.scalar_type(), wide = compute_type(own);
  TORCH_CHECK(parameter.scalar_type() == own || parameter.scalar_type() == wide, "expected ", name,
              " to have dtype ", own, own == wide ? "" : " or Float", " for a ", own,
              " input, but got ", parameter.scalar_type());
}

c10::SymInt workspace_size(const Tensor& input) { return (input.sym_numel() + 7) / 8 + kTagBytes; }

Transform Transform::of(const OptionalTensor& weight, const OptionalTensor& bias,
                        const OptionalTensor& residual, double eps, ActivationName activation,
                        double slope, const OptionalTensor& slopes, const OptionalTensor& mask,
                        int64_t group_size) {
  return {{or_undefined(residual), parse_activation(activation), slope, or_undefined(slopes)},
          or_undefined(weight),
          or_undefined(bias),
          or_undefined(mask),
          eps,
          group_size};
}

void Transform::fit_epilogue(const Tensor& input) {
  if (slopes.defined() && slopes.dim() != 1) slopes = slopes.reshape({-1});
  check_parameter_dtype(slopes, "negative_slope", input);
  if (!residual.defined() || residual.dtype() == input.dtype()) return;
  TORCH_CHECK(residual.is_floating_point(), "expected residual to have a floating-point dtype, ",
              "but got ", residual.scalar_type());
  residual = residual.to(input.scalar_type());
}

c10::SymInt Transform::statistics(const Tensor& input) const {
  return group_size ? input.sym_size(0) * (input.sym_size(1) / group_size) : input.sym_size(1);
}

void Transform::check_statistic(const Tensor& vector, const char* name, const Tensor& input) const {
  if (!group_size || !vector.defined()) return check_channel_vector(vector, name, input);
  check_device(vector, name, input);
  check_floating(vector, name);
  TORCH_CHECK(has_shape(vector, {statistics(input)}), "expected ", name, " to have shape [",
              statistics(input), "], a value per group, but got ", vector.sym_sizes());
}

void Transform::check_stats(const Tensor& stats, const Tensor& input) const {
  TORCH_CHECK(stats.defined(), "expected stats to be a tensor, but got None");
  check_device(stats, "stats", input);
  check_floating(stats, "stats");
  TORCH_CHECK(has_shape(stats, {2, statistics(input)}), "expected stats to have shape [2, ",
              statistics(input), "], but got ", stats.sym_sizes());
}

Tensor Transform::new_stats(const Tensor& input) const {
  return at::empty_symint({2, statistics(input)}, input.options().dtype(at::kDouble));
}

void Transform::check_parameter(const Tensor& parameter, const char* name,
                                const Tensor& input) const {
  if (!group_size || !parameter.defined() || parameter.dim() != 2) {
    return check_channel_vector(parameter, name, input);
  }
  check_device(parameter, name, input);
  check_floating(parameter, name);
  TORCH_CHECK(has_shape(parameter, input.sym_sizes().slice(0, 2)), "expected ", name,
              " to have a value for each channel of each sample, but got shape ",
              parameter.sym_sizes());
}

std::optional<Layout> Transform::other_layout(const Tensor& like, const Layout& preferred,
                                              bool has_bits, const Backend& backend) const {
  bool fits = !has_bits || !preferred.has_too_many_axes();
  if (group_size && like.size(0) > 1) {
    const int64_t per_sample = like.numel() / like.size(0), channels = like.size(1);
    const bool planar = channels == 1 || preferred.stride(1) * channels == per_sample;
    const bool aligned = !backend.needs_aligned_samples || per_sample % kSampleAlignment == 0;
    const bool channels_last = preferred.stride(1) == 1 && aligned;
    fits = fits && preferred.stride(0) == per_sample && (planar || channels_last);
  }
  return fits ? std::nullopt : std::optional(Layout::contiguous(like));
}

void Transform::check(const Tensor& input) const {
  if (group_size) {
    TORCH_CHECK_VALUE(group_size > 0 && expect((input.sym_size(1) % group_size).sym_eq(0)),
                      "expected group_size to divide ", input.sym_size(1), " channels, but got ",
                      group_size);
    TORCH_CHECK_VALUE(!mask.defined(), "expected no mask with a group_size");
    check_floating(input, "input");
  }
  check_parameter(weight, "weight", input);
  check_parameter(bias, "bias", input);
  check_alike(residual, "residual", input);
  TORCH_CHECK_VALUE(eps >= 0, "expected eps to be non-negative, but got ", eps);
  TORCH_CHECK_VALUE(std::isfinite(slope), "expected negative_slope to be finite, but got ", slope);
  TORCH_CHECK_TYPE(slopes.defined() == is_learned(activation),
                   "expected a tensor of slopes with activation 'prelu', and with no other");
  if (slopes.defined()) {
    check_device(slopes, "negative_slope", input);
    check_floating(slopes, "negative_slope");
    TORCH_CHECK(slopes.dim() == 1 && (TORCH_GUARD_OR_FALSE(slopes.sym_size(0).sym_eq(1)) ||
                                      has_shape(slopes, {input.sym_size(1)})),
                "expected negative_slope to have one value, or one for each of ", input.sym_size(1),
                " channels, but got shape ", slopes.sym_sizes());
  }
  if (!mask.defined()) return;
  check_floating(input, "input");
  check_device(mask, "mask", input);
  c10::SmallVector<c10::SymInt, 5> shape(input.sym_sizes().begin(), input.sym_sizes().end());
  shape.erase(shape.begin() + 1);
  TORCH_CHECK_TYPE(mask.scalar_type() == at::kBool,
                   "expected mask to have dtype torch.bool, but got ", mask.scalar_type());
  TORCH_CHECK(has_shape(mask, shape), "expected mask to have shape ", c10::SymIntArrayRef(shape),
              ", the input's less the channel axis, but got ", mask.sym_sizes());
}

Tensor Transform::describe(NormProblem& problem, const Tensor& like, const Layout& layout) const {
  const int64_t samples = group_size ? layout.size(0) : 1, channels = layout.size(1);
  const int64_t per_channel = like.numel() / samples / channels;
  const int64_t inner = channels == 1 ? per_channel : layout.stride(1);
  problem.shape = {per_channel / inner, channels, inner, samples};
  problem.group_size = group_size;
  problem.dtype = kernel_dtype(like);
  problem.activation = activation;
  problem.slope = slope;
  problem.eps = eps;
  problem.weight = parameter_vector(weight, "weight");
  problem.bias = parameter_vector(bias, "bias");
  problem.slopes = channel_vector(slopes, "negative_slope");
  if (slopes.defined() && slopes.numel() == 1) problem.slopes.stride = 0;
  if (!mask.defined()) return {};
  check_storage(mask, "mask");
  // The positions must lie in the order that they have in the full-size tensors.
  const Shape& shape = problem.shape;
  c10::SmallVector<int64_t, 5> strides;
  bool in_order = true;
  for (int64_t axis = 0; axis < mask.dim(); ++axis) {
    const int64_t full = layout.stride(axis == 0 ? 0 : axis + 1);
    strides.push_back(full < shape.inner ? full : full / shape.channels);
    in_order = in_order && (mask.size(axis) == 1 || mask.stride(axis) == strides.back());
  }
  Tensor arranged =
      in_order ? mask : at::empty_strided(mask.sizes(), strides, mask.options()).copy_(mask);
  problem.mask = static_cast<const uint8_t*>(arranged.const_data_ptr());
  return arranged;
}

void Transform::check_apart_from(const Tensor& written, const char* name) const {
  check_disjoint(written, name, weight, "weight");
  check_disjoint(written, name, bias, "bias");
  check_disjoint(written, name, slopes, "negative_slope");
}

}  // namespace dnnl_norm
