// Allocates full-size results.
#pragma once

#include <ATen/ops/empty_strided.h>
#include <sys/mman.h>

#include "ops/pool/allocator.h"
#include "ops/tensor.h"

namespace dnnl_norm {

// Without the pool a large block comes fresh from the system, and faulting it in by small pages
// takes longer than the kernel that fills it.
inline void advise_huge_pages([[maybe_unused]] const Tensor& tensor) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = uintptr_t{2} << 20;
  if (!tensor.is_cpu() || tensor.nbytes() < 2 * kHugePage) return;
  if (!pool::wants_huge_pages() || pool::holds(tensor.const_data_ptr())) return;
  const auto address = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
  const uintptr_t begin = (address + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t end = (address + tensor.nbytes()) & ~(kHugePage - 1);
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // Only advice: may fail.
#endif
}

inline Tensor allocate_strided(c10::SymIntArrayRef sizes, c10::SymIntArrayRef strides,
                               at::TensorOptions options) {
  Tensor tensor = at::empty_strided_symint(sizes, strides, options);
  advise_huge_pages(tensor);
  return tensor;
}

}  // namespace dnnl_norm
