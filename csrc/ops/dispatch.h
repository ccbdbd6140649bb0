// Calls from the autograd layer go through the dispatcher, so that tracing sees them.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include "ops/torch_private.h"

namespace dnnl_norm {

using torch_private::has_tangent, torch_private::is_traced;

// The operator `name`, whose kernel is kKernel.
template <auto& kKernel>
const auto& find_operator(const char* name) {
  static const auto handle = c10::Dispatcher::singleton()
                                 .findSchemaOrThrow(name, "")
                                 .typed<std::remove_reference_t<decltype(kKernel)>>();
  return handle;
}

// Calls it with autograd switched off.
template <auto& kKernel, class... Args>
auto call_operator(const char* name, Args&&... args) {
  const torch_private::BelowAutograd guard;
  return find_operator<kKernel>(name).call(std::forward<Args>(args)...);
}

// Inference mode records nothing, even under enable_grad().
inline bool wants_grad(const Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad() && c10::GradMode::is_enabled() &&
         !c10::InferenceMode::is_enabled();
}

// A forward-mode tangent counts, so that autograd refuses it rather than lose it.
inline bool is_differentiated(const Tensor& tensor) {
  return wants_grad(tensor) || has_tangent(tensor);
}

}  // namespace dnnl_norm
