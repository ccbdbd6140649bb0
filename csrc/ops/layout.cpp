#include "ops/layout.h"

#include <algorithm>

#include "ops/allocation.h"
#include "ops/checks.h"
#include "ops/torch_private.h"

namespace dnnl_norm {

Layout::Layout(const Tensor& tensor)
    : sizes_(tensor.sym_sizes().begin(), tensor.sym_sizes().end()),
      strides_(tensor.sym_strides().begin(), tensor.sym_strides().end()),
      options_(tensor.options()) {
  if (is_dense(tensor)) return;
  pack(TORCH_GUARD_OR_FALSE(strides_[1].sym_eq(1)) && !TORCH_GUARD_OR_FALSE(sizes_[1].sym_le(1)));
}

// A size that depends on data is taken to be more than 1.
bool Layout::is_dense(const Tensor& tensor) const {
  const auto is_known = [](const c10::SymInt& n) { return !n.is_heap_allocated() || n.has_hint(); };
  if (!torch_private::has_symbolic_shape(tensor) ||
      (std::all_of(sizes_.begin(), sizes_.end(), is_known) &&
       std::all_of(strides_.begin(), strides_.end(), is_known))) {
    return tensor.is_non_overlapping_and_dense();
  }
  c10::SmallVector<int64_t, 5> left;
  for (int64_t axis = 0; axis < dim(); ++axis) {
    if (!TORCH_GUARD_OR_FALSE(sizes_[axis].sym_eq(1))) left.push_back(axis);
  }
  // torch writes a stride as a product of sizes, or of max(size, 1).
  c10::SymInt product = 1, guarded_product = 1;
  while (!left.empty()) {
    const auto next = std::find_if(left.begin(), left.end(), [&](int64_t axis) {
      return TORCH_GUARD_OR_FALSE(strides_[axis].sym_eq(product)) ||
             TORCH_GUARD_OR_FALSE(strides_[axis].sym_eq(guarded_product));
    });
    if (next == left.end()) return false;
    product *= sizes_[*next];
    guarded_product *= sizes_[*next].max(1);
    left.erase(next);
  }
  return true;
}

Layout::Layout(const Tensor& tensor, at::IntArrayRef strides) : Layout(tensor) {
  if (strides.empty() || tensor.sym_numel() == 0) return;
  bool dense = strides.size() == sizes_.size();
  c10::SmallVector<std::pair<int64_t, int64_t>, 5> axes;
  for (size_t axis = 0; dense && axis < strides.size(); ++axis) {
    const int64_t extent = sizes_[axis].guard_int(__FILE__, __LINE__);
    dense = strides[axis] >= 0;
    if (extent > 1) axes.emplace_back(strides[axis], extent);
  }
  std::sort(axes.begin(), axes.end());
  int64_t next = 1;
  for (const auto& [step, extent] : axes) {
    dense = dense && step == next;
    next *= extent;
  }
  TORCH_CHECK_VALUE(dense, "expected strides to be dense for shape ", tensor.sym_sizes(),
                    ", but got ", strides);
  strides_.assign(strides.begin(), strides.end());
}

Layout Layout::contiguous(const Tensor& tensor) {
  Layout layout(tensor);
  layout.pack(false);
  return layout;
}

void Layout::pack(bool channels_last) {
  c10::SymInt next = channels_last ? sizes_[1] : 1;
  strides_[1] = 1;
  for (int64_t axis = dim() - 1; axis >= 0; --axis) {
    if (channels_last && axis == 1) continue;
    strides_[axis] = next;
    next = next * sizes_[axis];
  }
}

bool Layout::has_too_many_axes() const {
  const auto is_long = [](const c10::SymInt& extent) { return extent > 1; };
  return dim() > AxisOrder::kMaxAxes &&
         std::count_if(sizes_.begin(), sizes_.end(), is_long) > AxisOrder::kMaxAxes;
}

AxisOrder Layout::axis_order() const {
  AxisOrder order{};
  if (has_too_many_axes()) {  // Then it is contiguous, as one axis would be.
    order.axes = 1;
    order.extents[0] = size(0) * stride(0);
    order.strides[0] = 1;
    return order;
  }
  for (int64_t axis = 0; axis < dim(); ++axis) {
    if (size(axis) == 1) continue;
    order.extents[order.axes] = size(axis);
    order.strides[order.axes++] = stride(axis);
  }
  for (int axis = 0; axis < order.axes; ++axis) {
    int place = 0;
    for (int other = 0; other < order.axes; ++other) {
      place += order.strides[other] > order.strides[axis];
    }
    order.tag |= static_cast<uint64_t>(axis) << 4 * place;
  }
  return order;
}

bool Layout::describes(const Tensor& tensor) const {
  for (int64_t axis = 0; axis < dim(); ++axis) {
    if (size(axis) > 1 && tensor.stride(axis) != stride(axis)) return false;
  }
  return true;
}

Tensor Layout::allocate() const { return allocate_strided(sizes_, strides_, options_); }

Tensor Layout::arrange(const Tensor& tensor, const char* name, const Tensor& spare) const {
  check_storage(tensor, name);
  if (!tensor.defined() || describes(tensor)) return tensor;
  return (spare.defined() ? spare : allocate()).copy_(tensor);
}

Tensor Layout::stand_in(const Tensor& result) const {
  return !result.defined() || describes(result) ? result : allocate();
}

}  // namespace dnnl_norm
