// Calls from the autograd layer go through the dispatcher, so that tracing sees them.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>

#include "ops/tensors.h"

namespace dnnl_norm {

// Calls the operator `name`, whose kernel is kKernel, with autograd switched off.
template <auto& kKernel, class... Args>
auto call_operator(const char* name, Args&&... args) {
  static const auto handle = c10::Dispatcher::singleton()
                                 .findSchemaOrThrow(name, "")
                                 .typed<std::remove_reference_t<decltype(kKernel)>>();
  const at::AutoDispatchBelowADInplaceOrView guard;
  return handle.call(std::forward<Args>(args)...);
}

inline bool wants_grad(const Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad() && c10::GradMode::is_enabled();
}

// A forward-mode tangent counts, so that autograd refuses it rather than lose it.
inline bool is_differentiated(const Tensor& tensor) {
  return wants_grad(tensor) || (tensor.defined() && tensor._fw_grad(0).defined());
}

}  // namespace dnnl_norm
