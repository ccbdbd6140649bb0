#include "ops/tensors.h"

#include <ATen/ops/empty_strided.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <string_view>

namespace dnnl_norm {
namespace {

// `count` pieces of `width` bytes, `step` bytes apart.
struct Footprint {
  intptr_t begin;
  int64_t count = 1, step = 1, width;

  explicit Footprint(const Tensor& tensor)
      : begin(reinterpret_cast<intptr_t>(tensor.const_data_ptr())), width(tensor.element_size()) {
    if (tensor.is_non_overlapping_and_dense()) {
      width *= tensor.numel();
    } else if (tensor.stride(0) != 0) {
      count = tensor.numel();
      step = tensor.stride(0) * width;
    }
  }

  intptr_t end() const { return begin + (count - 1) * step + width; }

  bool touches(intptr_t from, intptr_t to) const {
    const int64_t first = from < begin + width ? 0 : (from - begin - width) / step + 1;
    return first < count && begin + first * step < to;
  }
};

// A large block comes fresh from the system, and faulting it in by small pages takes longer than
// the kernel that fills it.
void advise_huge_pages([[maybe_unused]] const Tensor& tensor) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = uintptr_t{2} << 20;
  static const bool enabled = [] {
    const char* setting = std::getenv("DNNL_NORM_HUGE_PAGES");
    return !setting || std::string_view(setting) != "0";
  }();
  if (!enabled || !tensor.is_cpu() || tensor.nbytes() < 2 * kHugePage) return;
  const auto address = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
  const uintptr_t begin = (address + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t end = (address + tensor.nbytes()) & ~(kHugePage - 1);
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // Only advice: may fail.
#endif
}

}  // namespace

DType kernel_dtype(const Tensor& tensor) {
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

ChannelVector channel_vector(const Tensor& tensor, const char* name, int64_t row) {
  if (!tensor.defined()) return {};
  check_storage(tensor, name);
  auto* data = static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()));
  return {data + row * tensor.stride(0) * tensor.element_size(), tensor.stride(-1),
          kernel_dtype(tensor)};
}

void begin_writing(const Tensor& tensor) {
  tensor.unsafeGetTensorImpl()->bump_version();
  tensor.mutable_data_ptr();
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
  TORCH_CHECK(!tensor.defined() || tensor.sym_sizes() == reference.sym_sizes(), "expected ", name,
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

bool overlap(const Tensor& a, const Tensor& b) {
  if (!a.defined() || !b.defined() || a.numel() == 0 || b.numel() == 0) return false;
  const Footprint first(a), second(b);
  if (first.end() <= second.begin || second.end() <= first.begin) return false;
  for (int64_t piece = 0; piece < first.count; ++piece) {
    const intptr_t from = first.begin + piece * first.step;
    if (second.touches(from, from + first.width)) return true;
  }
  return false;
}

void check_disjoint(const Tensor& written, const char* written_name, const Tensor& other,
                    const char* other_name) {
  TORCH_CHECK_VALUE(!overlap(written, other), "expected ", written_name,
                    ", which is written, to have memory of its own, but it overlaps ", other_name);
}

void check_same_or_disjoint(const Tensor& written, const char* written_name, const Tensor& other,
                            const char* other_name) {
  if (data_or_null(written) != data_or_null(other)) {
    check_disjoint(written, written_name, other, other_name);
  }
}

Layout::Layout(const Tensor& tensor)
    : sizes_(tensor.sym_sizes().begin(), tensor.sym_sizes().end()),
      strides_(tensor.sym_strides().begin(), tensor.sym_strides().end()),
      options_(tensor.options()) {
  if (!tensor.is_non_overlapping_and_dense()) pack(sizes_[1] > 1 && strides_[1] == 1);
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

bool Layout::describes(const Tensor& tensor) const {
  for (int64_t axis = 0; axis < dim(); ++axis) {
    if (size(axis) > 1 && tensor.stride(axis) != stride(axis)) return false;
  }
  return true;
}

Tensor Layout::allocate() const {
  Tensor tensor = at::empty_strided_symint(sizes_, strides_, options_);
  advise_huge_pages(tensor);
  return tensor;
}

Tensor Layout::arrange(const Tensor& tensor, const char* name) const {
  check_storage(tensor, name);
  return !tensor.defined() || describes(tensor) ? tensor : allocate().copy_(tensor);
}

}  // namespace dnnl_norm
