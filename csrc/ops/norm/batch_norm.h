// What the short cut from Python calls for BatchNorm.
#pragma once

#include "ops/norm/transform.h"

namespace dnnl_norm {

// The kernel of _batch_norm_eager. Returns the output, or nothing if it has overwritten the input.
Tensor batch_norm_eager(const Transform& transform, const Tensor& input,
                        const OptionalTensor& running_mean, const OptionalTensor& running_var,
                        bool training, double momentum, bool inplace, const OptionalTensor& counter,
                        bool cumulative, bool exact_hooks);

// Whether batch_norm would run the kernels on these arguments, and not raise. It changes nothing.
bool batch_norm_accepts(const Tensor& input, const OptionalTensor& running_mean,
                        const OptionalTensor& running_var, const OptionalTensor& weight,
                        const OptionalTensor& bias, bool training, double momentum, double eps);

}  // namespace dnnl_norm
