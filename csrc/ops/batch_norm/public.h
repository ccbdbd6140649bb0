// What the public batch_norm operator accepts.
#pragma once

#include "ops/tensor.h"

namespace dnnl_norm {

// Whether batch_norm would run the kernels on these arguments, and not raise. It changes nothing.
bool batch_norm_accepts(const Tensor& input, const OptionalTensor& running_mean,
                        const OptionalTensor& running_var, const OptionalTensor& weight,
                        const OptionalTensor& bias, bool training, double momentum, double eps);

}  // namespace dnnl_norm
