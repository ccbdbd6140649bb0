#include "ops/checks.h"

namespace dnnl_norm {

bool has_shape(const Tensor& tensor, c10::SymIntArrayRef shape) {
  const c10::SymIntArrayRef own = tensor.sym_sizes();
  if (own.size() != shape.size()) return false;
  for (size_t axis = 0; axis < own.size(); ++axis) {
    const c10::SymInt &size = own[axis], &wanted = shape[axis];
    // The symbolic comparison would slow a small call.
    if (!size.is_heap_allocated() && size.as_int_unchecked() == wanted.as_int_unchecked()) continue;
    if (!expect(size.sym_eq(wanted))) return false;
  }
  return true;
}

void check_floating(const Tensor& tensor, const char* name) {
  if (!tensor.defined()) return;
  const auto type = tensor.scalar_type();
  TORCH_CHECK_NOT_IMPLEMENTED(
      type == at::kFloat || type == at::kDouble || type == at::kBFloat16 || type == at::kHalf,
      "expected ", name, " to have dtype float32, float64, bfloat16 or float16, but got ", type);
}

void check_device(const Tensor& tensor, const char* name, const Tensor& reference) {
  TORCH_CHECK(!tensor.defined() || tensor.device() == reference.device(), "expected ", name,
              " to be on the input's device ", reference.device(), ", but got ", tensor.device());
}

void check_shape(const Tensor& tensor, const char* name, const Tensor& reference) {
  TORCH_CHECK(!tensor.defined() || has_shape(tensor, reference.sym_sizes()), "expected ", name,
              " to have the input's shape ", reference.sym_sizes(), ", but got ",
              tensor.sym_sizes());
}

void check_alike(const Tensor& tensor, const char* name, const Tensor& reference) {
  check_device(tensor, name, reference);
  check_shape(tensor, name, reference);
  TORCH_CHECK(!tensor.defined() || tensor.dtype() == reference.dtype(), "expected ", name,
              " to have the input's dtype ", reference.scalar_type(), ", but got ",
              tensor.scalar_type());
}

void check_dense(const Tensor& tensor, const char* name) {
  TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(), "expected ", name,
                    " to be dense, but got strides ", tensor.sym_strides(), " for shape ",
                    tensor.sym_sizes());
}

void check_storage(const Tensor& tensor, const char* name) {
  if (!tensor.defined() || tensor.numel() == 0) return;
  int64_t elements = tensor.storage_offset() + 1;
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    elements += (tensor.size(axis) - 1) * tensor.stride(axis);
  }
  const size_t needed = elements * tensor.element_size();
  const size_t held =
      tensor.has_storage() && tensor.storage().data() ? tensor.storage().nbytes() : 0;
  TORCH_CHECK(held >= needed, "expected the storage of ", name, " to hold ", needed,
              " bytes, but it holds ", held);
}

void check_writable_vector(const Tensor& vector, const char* name) {
  if (!vector.defined()) return;
  check_storage(vector, name);
  TORCH_CHECK_VALUE(vector.numel() == 1 || vector.stride(0) != 0, "expected ", name,
                    " to have memory for each channel, but got an expanded tensor");
}

}  // namespace dnnl_norm
