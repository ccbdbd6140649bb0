// The entry points of a CPU kernel library.
#pragma once

#include "common/backend.h"

namespace dnnl_norm::cpu {

void batch_norm_forward(Context& context, const BatchNormForward& args);
void batch_norm_backward(Context& context, const BatchNormBackward& args);
void merge(Context& context, const Merge& args);
void lrn(Context& context, const Lrn& args);

}  // namespace dnnl_norm::cpu
