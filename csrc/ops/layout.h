// Layout analysis. What does not touch data works on symbolic shapes too, so the meta kernels are
// the real ones, cut short, and fake strides match real ones by construction.
#pragma once

#include "common/workspace.h"
#include "ops/tensor.h"

namespace dnnl_norm {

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

  // For a workspace's tag to name their order. Such a layout must then be the contiguous one.
  bool has_too_many_axes() const;
  AxisOrder axis_order() const;

  bool describes(const Tensor& tensor) const;
  Tensor allocate() const;
  // The tensor itself if it is in this layout, or undefined; else a copy that is, made in `spare`
  // if that is defined.
  Tensor arrange(const Tensor& tensor, const char* name, const Tensor& spare = {}) const;
  // Where a kernel should write `result`: that tensor, or else a new one to be copied to it.
  Tensor stand_in(const Tensor& result) const;

 private:
  bool is_dense(const Tensor& tensor) const;
  void pack(bool channels_last);

  c10::SmallVector<c10::SymInt, 5> sizes_, strides_;
  at::TensorOptions options_;
};

}  // namespace dnnl_norm
