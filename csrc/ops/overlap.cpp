#include "ops/overlap.h"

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

}  // namespace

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

}  // namespace dnnl_norm
