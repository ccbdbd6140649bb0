// Calls from the autograd layer go through the dispatcher, so that tracing sees them.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "ops/tensor.h"

namespace dnnl_norm {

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
  const at::AutoDispatchBelowADInplaceOrView guard;
  return find_operator<kKernel>(name).call(std::forward<Args>(args)...);
}

// Inference mode records nothing, even under enable_grad().
inline bool wants_grad(const Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad() && c10::GradMode::is_enabled() &&
         !c10::InferenceMode::is_enabled();
}

inline bool has_tangent(const Tensor& tensor) {
  return tensor.defined() && tensor._fw_grad(0).defined();
}

// A forward-mode tangent counts, so that autograd refuses it rather than lose it.
inline bool is_differentiated(const Tensor& tensor) {
  return wants_grad(tensor) || has_tangent(tensor);
}

// Whether calls on `tensor` are being written into a graph, which may later run on other tensors.
inline bool is_traced(const Tensor& tensor) {
  using c10::impl::TorchDispatchModeKey, c10::impl::TorchDispatchModeTLS;
  return tensor.key_set().has_any(c10::python_ks) ||
         tensor.key_set().has(c10::DispatchKey::Functionalize) ||
         TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::PROXY).has_value();
}

}  // namespace dnnl_norm
