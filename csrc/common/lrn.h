// LRN's kernel arguments, for host and device.
#pragma once

#include "common/dtype.h"

namespace dnnl_norm {

// Axes of extent 1 are dropped, so a tensor with more than this would not fit in memory.
inline constexpr int kMaxWindowAxes = 40;

// A dense, non-empty tensor seen as (outer, extents[0], ..., extents[axes - 1], inner), with a
// window on each middle axis: the channel axis, or the spatial ones. There is at least one.
//
// With d = k + alpha * (the window's sum of x^2):
//   forward:   result = x * d^-beta
//   backward:  result = dy * d^-beta - 2 alpha beta x * (the mirrored window's sum of
//              dy * x * d^(-beta - 1))
struct Lrn {
  DType dtype;
  int64_t outer, inner;
  int axes;
  int64_t extents[kMaxWindowAxes];
  int64_t before, after;  // The window's reach. Each is below the largest extent.
  double alpha;           // Already divided by the window's size.
  double beta, k;
  const void* input;
  const void* grad_output;  // Null in forward.
  void* result;             // May be `input` in forward, and `grad_output` in backward.

  DN_INLINE bool in_place() const { return result == input || result == grad_output; }

  DN_INLINE int64_t numel() const {
    int64_t product = outer * inner;
    for (int axis = 0; axis < axes; ++axis) product *= extents[axis];
    return product;
  }
};

}  // namespace dnnl_norm
