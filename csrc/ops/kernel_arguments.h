// Describes tensors to the kernels, which see only pointers.
#pragma once

#include "common/norm.h"
#include "ops/checks.h"
#include "ops/torch_private.h"

namespace dnnl_norm {

inline DType kernel_dtype(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kFloat:
      return DType::kFloat32;
    case at::kDouble:
      return DType::kFloat64;
    case at::kBFloat16:
      return DType::kBFloat16;
    case at::kHalf:
      return DType::kFloat16;
    default:
      TORCH_INTERNAL_ASSERT(tensor.scalar_type() == at::kChar);
      return DType::kInt8;
  }
}

// A 1-D tensor, or one row of a 2-D one.
inline ChannelVector channel_vector(const Tensor& tensor, const char* name, int64_t row = 0) {
  if (!tensor.defined()) return {};
  check_storage(tensor, name);
  auto* data = static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()));
  return {data + row * tensor.stride(0) * tensor.element_size(), tensor.stride(-1),
          kernel_dtype(tensor)};
}

// A value for each channel, or for each channel of each sample.
inline ChannelVector parameter_vector(const Tensor& tensor, const char* name) {
  ChannelVector vector = channel_vector(tensor, name);
  if (!tensor.defined() || tensor.dim() == 1) return vector;
  check_dense(tensor, name);
  vector.sample_stride = tensor.stride(0);
  return vector;
}

// Tells autograd of a change in place, and ends any copy-on-write sharing.
inline void begin_writing(const Tensor& tensor) {
  torch_private::advance_version(tensor);
  tensor.mutable_data_ptr();
}

// Autograd is not told of this change. Stock's backward saves the running statistics, without
// reading them in training, and so does not advance their version either.
inline void begin_updating(const Tensor& running) { running.mutable_data_ptr(); }

}  // namespace dnnl_norm
