// Checks of single arguments. Each names the argument in its error, and passes an undefined tensor.
// Those that do not touch data work on symbolic shapes too, even ones that depend on data.
#pragma once

#include "ops/tensor.h"

namespace dnnl_norm {

// Whether `condition` holds. One that depends on data is assumed to, and checked when the graph
// runs.
inline bool expect(const c10::SymBool& condition) {
  return condition.expect_true(__FILE__, __LINE__);
}

bool has_shape(const Tensor& tensor, c10::SymIntArrayRef shape);

void check_floating(const Tensor& tensor, const char* name);
void check_device(const Tensor& tensor, const char* name, const Tensor& reference);
void check_shape(const Tensor& tensor, const char* name, const Tensor& reference);
// The reference's device, shape and dtype.
void check_alike(const Tensor& tensor, const char* name, const Tensor& reference);
void check_dense(const Tensor& tensor, const char* name);
// The storage really holds every element: it has not been shrunk or freed.
void check_storage(const Tensor& tensor, const char* name);
// Each element has memory of its own.
void check_writable_vector(const Tensor& vector, const char* name);

}  // namespace dnnl_norm
