#include "ops/copy.h"

#include "ops/checks.h"
#include "ops/dispatch.h"
#include "ops/registration.h"

namespace dnnl_norm {
namespace {

// Above this many elements, clone() uses several threads.
constexpr int64_t kLargestQuickCopy = 32768;

Tensor copy_kernel(const Tensor& tensor) {
  TORCH_CHECK(tensor.defined(), "expected a tensor, but got None");
  if (!tensor.is_meta()) check_storage(tensor, "tensor");
  return tensor.clone();
}

Tensor copy_of_values(const Tensor& tensor, const char* name) {
  if (is_traced(tensor)) return call_operator<copy_kernel>("dnnl_norm::_copy", tensor);
  const torch_private::BelowAutograd guard;
  if (!torch_private::is_plain_memory(tensor)) return tensor.clone();
  check_storage(tensor, name);
  if (!tensor.is_cpu() || !tensor.is_contiguous() || tensor.numel() == 0 ||
      tensor.numel() > kLargestQuickCopy || tensor.is_conj() || tensor.is_quantized()) {
    return tensor.clone();
  }
  // Two calls of clone() would add a tenth to a small layer's step.
  Tensor copy = torch_private::empty_on_cpu(tensor.sizes(), tensor.scalar_type());
  memcpy(copy.mutable_data_ptr(), tensor.const_data_ptr(), tensor.nbytes());
  return copy;
}

Tensor copy_with_autograd(const Tensor& tensor) {
  TORCH_CHECK(tensor.defined(), "expected a tensor, but got None");
  return wants_grad(tensor) || has_tangent(tensor) ? own_copy(tensor, "tensor")
                                                   : copy_of_values(tensor, "tensor");
}

}  // namespace

Tensor own_copy(const Tensor& tensor, const char* name) {
  if (!tensor.defined()) return tensor;
  if (has_tangent(tensor)) return tensor.clone();
  Tensor copy = copy_of_values(tensor, name);
  if (tensor.requires_grad()) torch_private::share_gradient_edge(copy, tensor);
  return copy;
}

TORCH_LIBRARY_FRAGMENT(dnnl_norm, m) {
  define_kernel(m, "_copy(Tensor tensor) -> Tensor", copy_kernel, Derivative::kRegisteredApart);
  m.impl("_copy", torch::dispatch(c10::DispatchKey::Autograd, copy_with_autograd));
}

}  // namespace dnnl_norm
