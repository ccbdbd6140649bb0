// Tensors that may be absent.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace dnnl_norm {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

inline const Tensor& or_undefined(const OptionalTensor& tensor) {
  static const Tensor undefined;
  return tensor ? *tensor : undefined;
}

inline OptionalTensor or_none(const Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

inline const void* data_or_null(const Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr() : nullptr;
}

inline void* mutable_data_or_null(const Tensor& tensor) {
  return tensor.defined() ? tensor.mutable_data_ptr() : nullptr;
}

inline at::ScalarType compute_type(at::ScalarType type) {
  return type == at::kDouble ? at::kDouble : at::kFloat;
}

}  // namespace dnnl_norm
