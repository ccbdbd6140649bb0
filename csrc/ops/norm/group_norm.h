// What the short cut from Python calls for GroupNorm and InstanceNorm.
#pragma once

#include "ops/norm/transform.h"

namespace dnnl_norm {

// The kernel of _group_norm_eager. Without `num_groups` it is InstanceNorm. Returns the output, or
// nothing if it has overwritten the input.
Tensor group_norm_eager(const Transform& transform, const Tensor& input,
                        std::optional<int64_t> num_groups, const OptionalTensor& running_mean,
                        const OptionalTensor& running_var, bool use_input_stats, double momentum,
                        const OptionalTensor& sample_scale, const OptionalTensor& sample_shift,
                        bool inplace, bool exact_hooks);

// Whether stock and the kernels would both take these arguments. It changes nothing.
bool group_norm_accepts(const Tensor& input, std::optional<int64_t> num_groups,
                        const OptionalTensor& running_mean, const OptionalTensor& running_var,
                        const OptionalTensor& weight, const OptionalTensor& bias,
                        bool use_input_stats, double momentum, double eps);

}  // namespace dnnl_norm
