#include "ops/batch_norm/transform.h"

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

void check_batch_norm_rank(const Tensor& input) {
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

void check_channel_pair(const Tensor& pair, const char* name, const Tensor& input) {
  TORCH_CHECK(pair.defined(), "expected ", name, " to be a tensor, but got None");
  check_device(pair, name, input);
  check_floating(pair, name);
  TORCH_CHECK(has_shape(pair, {2, input.sym_size(1)}), "expected ", name, " to have shape [2, ",
              input.sym_size(1), "], but got ", pair.sym_sizes());
}

Tensor new_channel_pair(const Tensor& input) {
  return at::empty_symint({2, input.sym_size(1)}, input.options().dtype(at::kDouble));
}

c10::SymInt workspace_size(const Tensor& input) { return (input.sym_numel() + 7) / 8 + kTagBytes; }

Transform Transform::of(const OptionalTensor& weight, const OptionalTensor& bias,
                        const OptionalTensor& residual, double eps, ActivationName activation,
                        double slope, const OptionalTensor& slopes, const OptionalTensor& mask) {
  return {{or_undefined(residual), parse_activation(activation), slope, or_undefined(slopes)},
          or_undefined(weight),
          or_undefined(bias),
          or_undefined(mask),
          eps};
}

void Transform::check(const Tensor& input) const {
  check_channel_vector(weight, "weight", input);
  check_channel_vector(bias, "bias", input);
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

Tensor Transform::describe(BatchNormProblem& problem, const Tensor& like,
                           const Layout& layout) const {
  const int64_t channels = layout.size(1), per_channel = like.numel() / channels;
  const int64_t inner = channels == 1 ? per_channel : layout.stride(1);
  problem.shape = {per_channel / inner, channels, inner};
  problem.dtype = kernel_dtype(like);
  problem.activation = activation;
  problem.slope = slope;
  problem.eps = eps;
  problem.weight = channel_vector(weight, "weight");
  problem.bias = channel_vector(bias, "bias");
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
