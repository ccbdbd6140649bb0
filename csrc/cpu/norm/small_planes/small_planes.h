// GroupNorm and InstanceNorm where a channel has few values in each sample.
//
// The usual path (slabs.h) does some arithmetic in double for every cell, which on rows and small
// planes costs more than the elements do. Here a thread takes whole groups through all their phases
// while they are in cache, and works in double only once for each group:
//
//   xhat = (x - mean) * invstd
//   y    = activation(xhat * weight + bias + residual)
//   dx   = (g * weight - mean(g * weight) - xhat * mean(g * weight * xhat)) * invstd
//
// g is the gradient at the activation's argument, and the means are over a group.
#pragma once

#include "common/backend.h"

namespace dnnl_norm::cpu::small_planes {

// The two paths round differently. So only the sizes decide, and not the layout, the activation or
// whether statistics are given: applying saved statistics must repeat forward's bits.
bool serves(const NormProblem& problem);

void forward(Context& context, const NormForward& args);
// A workspace must be in the order of the tensors.
void backward(Context& context, const NormBackward& args);

}  // namespace dnnl_norm::cpu::small_planes
