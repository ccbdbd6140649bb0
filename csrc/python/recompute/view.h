// How a tensor looks at its storage.
#pragma once

#include <ATen/ops/empty.h>

#include "python/recompute/unwatched.h"

namespace dnnl_norm::recompute {

// Whether `tensor` is no more than a strided view of memory that we can copy.
inline bool is_plain(const Tensor& tensor) {
  return tensor.defined() && (tensor.is_cpu() || tensor.is_cuda()) &&
         tensor.layout() == at::kStrided && torch_private::has_only_bytes(tensor) &&
         !(tensor.is_nested() || tensor.is_quantized() || tensor.is_conj());
}

// All that there is to a plain tensor, but for its memory.
struct View {
  at::DimVector sizes, strides;
  int64_t offset;
  at::ScalarType dtype;
  at::Device device;
  bool is_dense, requires_grad;

  explicit View(const Tensor& tensor)
      : sizes(tensor.sizes()),
        strides(tensor.strides()),
        offset(tensor.storage_offset()),
        dtype(tensor.scalar_type()),
        device(tensor.device()),
        is_dense(tensor.is_non_overlapping_and_dense()),
        requires_grad(tensor.requires_grad()) {}

  int64_t element_size() const { return c10::elementSize(dtype); }
  int64_t nbytes() const { return c10::multiply_integers(sizes) * element_size(); }

  // The bytes from its first element to the end of its last.
  int64_t span() const { return at::detail::computeStorageNbytes(sizes, strides, element_size()); }

  bool fills(int64_t storage_bytes) const {
    return is_dense && offset == 0 && nbytes() == storage_bytes;
  }

  bool operator==(const View& other) const {
    return sizes == other.sizes && strides == other.strides && offset == other.offset &&
           dtype == other.dtype && device == other.device;
  }

  Tensor on(c10::Storage storage) const {
    TORCH_CHECK(offset * element_size() + span() <= static_cast<int64_t>(storage.nbytes()),
                "a tensor of shape ", at::IntArrayRef(sizes), " is needed for gradient ",
                "computation, but its storage was resized to ", storage.nbytes(), " bytes");
    return torch_private::tensor_on(std::move(storage), dtype, sizes, strides, offset);
  }

  // A tensor like this in new memory, whose values are arbitrary.
  Tensor blank() const {
    const Unwatched unwatched;
    const Tensor bytes = at::empty({span()}, at::device(device).dtype(at::kByte));
    return torch_private::tensor_on(bytes.storage(), dtype, sizes, strides, 0);
  }
};

// A copy of `count` bytes of `storage`, from `first` on.
inline c10::Storage copy_of(c10::Storage storage, int64_t first, int64_t count) {
  TORCH_CHECK(first + count <= static_cast<int64_t>(storage.nbytes()),
              "cannot copy a tensor whose storage has been freed");
  const Unwatched unwatched;
  return torch_private::tensor_on(std::move(storage), at::kByte, count, 1, first).clone().storage();
}

}  // namespace dnnl_norm::recompute
