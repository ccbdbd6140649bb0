// The derivatives of backward itself, which a gradient penalty needs.
#pragma once

#include "ops/norm/saved.h"

namespace dnnl_norm {

// Whether the kernels can take `grad`, which else has a tangent or belongs to a transform.
bool is_ordinary_gradient(const Tensor& grad);

// Given the gradients `of_results` at the results of saved.gradients(grad), any of which may be
// undefined: those at its arguments, with the one at `grad` in the place of the sums.
Gradients second_gradients(Saved saved, Tensor grad, Gradients of_results);

}  // namespace dnnl_norm
