// Whether tensors share memory. They must be dense or 1-D, and undefined ones share none.
#pragma once

#include "ops/tensor.h"

namespace dnnl_norm {

void check_disjoint(const Tensor& written, const char* written_name, const Tensor& other,
                    const char* other_name);
// As check_disjoint, but the two may also be the very same elements.
void check_same_or_disjoint(const Tensor& written, const char* written_name, const Tensor& other,
                            const char* other_name);

}  // namespace dnnl_norm
