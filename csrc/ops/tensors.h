// Checks, layout analysis and allocation that all operators share. What does not touch data works
// on symbolic shapes too, so the meta kernels are the real ones, cut short.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "common/batch_norm.h"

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

DType kernel_dtype(const Tensor& tensor);
// A 1-D tensor, or one row of a 2-D one.
ChannelVector channel_vector(const Tensor& tensor, const char* name, int64_t row = 0);
// Tells autograd of a change in place, and ends any copy-on-write sharing.
void begin_writing(const Tensor& tensor);

// Each check names the argument in its error, and passes an undefined tensor.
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

// The tensors must be dense or 1-D.
bool overlap(const Tensor& a, const Tensor& b);
void check_disjoint(const Tensor& written, const char* written_name, const Tensor& other,
                    const char* other_name);
// As check_disjoint, but the two may also be the very same elements.
void check_same_or_disjoint(const Tensor& written, const char* written_name, const Tensor& other,
                            const char* other_name);

// Sizes and dense strides: the arrangement that a kernel's full-size tensors share.
class Layout {
 public:
  // The tensor's own strides if it is dense; else channels-last if it is nearly so, or contiguous.
  explicit Layout(const Tensor& tensor);
  // Raises unless `strides` are dense for the tensor's sizes.
  Layout(const Tensor& tensor, at::IntArrayRef strides);
  static Layout contiguous(const Tensor& tensor);

  int64_t dim() const { return static_cast<int64_t>(sizes_.size()); }
  int64_t size(int64_t axis) const { return sizes_[axis].expect_int(); }
  int64_t stride(int64_t axis) const { return strides_[axis].expect_int(); }

  bool describes(const Tensor& tensor) const;
  Tensor allocate() const;
  // The tensor itself if it is in this layout, or undefined; else a copy that is.
  Tensor arrange(const Tensor& tensor, const char* name) const;

 private:
  void pack(bool channels_last);

  c10::SmallVector<c10::SymInt, 5> sizes_, strides_;
  at::TensorOptions options_;
};

}  // namespace dnnl_norm
