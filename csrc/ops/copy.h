// Copies that no other code can reach, for backward to keep.
#pragma once

#include "ops/tensor.h"

namespace dnnl_norm {

// A differentiable copy of a tensor, or nothing for an undefined one. A compiler removes a plain
// clone(), but not this. It may still move the copy to backward, unless forward reads it too.
Tensor own_copy(const Tensor& tensor, const char* name);

}  // namespace dnnl_norm
