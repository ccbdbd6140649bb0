// Max pooling's indices on the CPU, as a byte each. _recompute/compact.py describes the operators.
#include <ATen/ops/empty_like.h>

#include <vector>

#include "ops/checks.h"
#include "ops/compact/parallel.h"
#include "ops/registration.h"

namespace dnnl_norm::compact {
namespace {

constexpr int kPlaces = 256;

// An index counts the elements of one channel of the input. It is the sum of its window's corner,
// which may lie in the padding, and of the offset of one of the window's places.
//
// For a window that holds only minus infinity, stock's channels-last kernel in three dimensions may
// leave the depth out of the index. The places from `size` on stand for such indices.
struct Windows {
  int64_t size = 1;                       // Places in a window.
  std::vector<int64_t> offsets{0};        // Of each place.
  std::vector<int64_t> corners{0};        // Of each output position.
  std::vector<int64_t> corners_in_plane;  // The same without the depth, in three dimensions.
};

// Each of `outer`, followed by `count` steps from `first`.
std::vector<int64_t> along_axis(const std::vector<int64_t>& outer, int64_t first, int64_t step,
                                int64_t count) {
  std::vector<int64_t> result;
  result.reserve(outer.size() * count);
  for (const int64_t start : outer) {
    for (int64_t index = 0; index < count; ++index) result.push_back(start + first + index * step);
  }
  return result;
}

Windows find_windows(const Tensor& pooled, at::IntArrayRef input_sizes, at::IntArrayRef kernel,
                     at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation) {
  const int64_t axes = kernel.size();
  TORCH_CHECK_VALUE(axes >= 1 && axes <= 3 && pooled.dim() > axes,
                    "expected a window of 1 to 3 axes, and a tensor with more");
  for (const auto& list : {input_sizes, stride, padding, dilation}) {
    TORCH_CHECK_VALUE(list.size() == kernel.size(), "expected a value for each axis, got ", list);
  }
  Windows windows;
  windows.corners_in_plane = {0};
  for (int64_t axis = 0; axis < axes; ++axis) {
    const int64_t step = c10::multiply_integers(input_sizes.slice(axis + 1));
    TORCH_CHECK_VALUE(kernel[axis] >= 1 && kernel[axis] < kPlaces && dilation[axis] >= 1 &&
                          input_sizes[axis] >= 1,
                      "expected a positive dilation and input size, and a kernel of 1 to 255");
    const int64_t count = pooled.size(axis - axes), in_plane = axis == 0 && axes == 3 ? 0 : step;
    windows.offsets = along_axis(windows.offsets, 0, dilation[axis] * step, kernel[axis]);
    windows.corners =
        along_axis(windows.corners, -padding[axis] * step, stride[axis] * step, count);
    windows.corners_in_plane = along_axis(windows.corners_in_plane, -padding[axis] * in_plane,
                                          stride[axis] * in_plane, count);
  }
  windows.size = windows.offsets.size();
  for (int64_t place = 0; axes == 3 && place < kernel[1] * kernel[2]; ++place) {
    windows.offsets.push_back(int64_t{windows.offsets[place]});
  }
  TORCH_CHECK_VALUE(windows.offsets.size() <= kPlaces, "a byte cannot hold a place in ", kernel);
  return windows;
}

// A tensor like `source`, whose elements are convert(element, output position).
template <class From, class To, class Convert>
Tensor convert_pooled(const Tensor& source, int64_t axes, int64_t positions, Convert convert) {
  check_storage(source, "the tensor");
  Tensor result = at::empty_like(source, c10::CppTypeToScalarType<To>::value);
  if (source.numel() == 0) return result;
  const bool is_channels_last =
      !source.is_contiguous() && source.dim() == axes + 2 && source.movedim(1, -1).is_contiguous();
  if (!is_channels_last && !source.is_contiguous()) {
    return result.copy_(convert_pooled<From, To>(source.contiguous(), axes, positions, convert));
  }
  const int64_t inner = is_channels_last ? source.size(1) : 1;
  const From* const from = source.const_data_ptr<From>();
  To* const to = result.mutable_data_ptr<To>();
  for_ranges(source.numel() / inner, inner, [&](int64_t begin, int64_t end) {
    const Convert own = convert;  // The compiler cannot keep a shared one's members in registers.
    const From* next = from + begin * inner;
    To* out = to + begin * inner;
    for (int64_t row = begin, position = begin % positions; row < end; position = 0) {
      const int64_t last = std::min(positions, position + end - row), width = inner;
      row += last - position;
      if (width == 1) {
        for (; position < last; ++position) *out++ = own(*next++, position);
      }
      for (; position < last; ++position) {
        for (int64_t channel = 0; channel < width; ++channel) *out++ = own(*next++, position);
      }
    }
  });
  return result;
}

Tensor pack_pool_indices(const Tensor& indices, at::IntArrayRef input_sizes, at::IntArrayRef kernel,
                         at::IntArrayRef stride, at::IntArrayRef padding,
                         at::IntArrayRef dilation) {
  const Windows windows = find_windows(indices, input_sizes, kernel, stride, padding, dilation);
  const uint64_t span = windows.offsets[windows.size - 1] + 1;
  std::vector<int16_t> table(span, -1);  // The first place with each offset.
  for (int64_t place = windows.size; place-- > 0;) table.at(windows.offsets[place]) = place;

  const auto convert = [span, places = table.data(), corners = windows.corners.data(), &windows](
                           int64_t index, int64_t position) -> uint8_t {
    uint64_t offset = index - corners[position];
    if (C10_LIKELY(offset < span && places[offset] >= 0)) return places[offset];
    offset = index - windows.corners_in_plane[position];
    const int64_t place = offset < span && places[offset] >= 0 ? windows.size + places[offset] : -1;
    TORCH_CHECK_VALUE(static_cast<size_t>(place) < windows.offsets.size(), "index ", index,
                      " lies outside its window");
    return place;
  };
  return convert_pooled<int64_t, uint8_t>(indices, kernel.size(), windows.corners.size(), convert);
}

Tensor unpack_pool_indices(const Tensor& places, at::IntArrayRef input_sizes,
                           at::IntArrayRef kernel, at::IntArrayRef stride, at::IntArrayRef padding,
                           at::IntArrayRef dilation) {
  Windows windows = find_windows(places, input_sizes, kernel, stride, padding, dilation);
  windows.offsets.resize(kPlaces);  // So that no byte reads past the end.
  const auto convert =
      [size = windows.size, offsets = windows.offsets.data(), corners = windows.corners.data(),
       in_plane = windows.corners_in_plane.data()](uint8_t place, int64_t position) {
        return (C10_LIKELY(place < size) ? corners : in_plane)[position] + offsets[place];
      };
  return convert_pooled<uint8_t, int64_t>(places, kernel.size(), windows.corners.size(), convert);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(dnnl_norm, m) {
  const std::string window =
      "SymInt[] input_sizes, int[] kernel, int[] stride, int[] padding, int[] dilation) -> Tensor";
  define(m, "_pack_pool_indices(Tensor indices, " + window, Use::kAnywhere);
  m.impl("_pack_pool_indices", torch::dispatch(c10::DispatchKey::CPU, pack_pool_indices));
  define(m, "_unpack_pool_indices(Tensor places, " + window, Use::kAnywhere);
  m.impl("_unpack_pool_indices", torch::dispatch(c10::DispatchKey::CPU, unpack_pool_indices));
}

}  // namespace dnnl_norm::compact
