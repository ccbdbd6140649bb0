// The entry points of a CPU kernel library.
#pragma once

#include "common/backend.h"

namespace dnnl_norm::cpu {

void norm_forward(Context& context, const NormForward& args);
void norm_backward(Context& context, const NormBackward& args);
void merge(Context& context, const Merge& args);
void lrn(Context& context, const Lrn& args);

}  // namespace dnnl_norm::cpu
