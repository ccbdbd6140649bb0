// The workspace of a gated activation, for host and device.
//
// Element i, in forward's memory order, has bit i % 8 of byte i / 8. Eight more bytes hold a tag
// that names that order. It has to travel with the bits: saved-tensor hooks and checkpointing may
// hand backward any layout of the other tensors, and a workspace from another run of forward.
#pragma once

#include "common/dtype.h"

namespace dnnl_norm {

inline constexpr int kTagBytes = 8;

DN_INLINE constexpr int64_t workspace_bytes(int64_t numel) {
  return ceil_div(numel, 8) + kTagBytes;
}

DN_INLINE uint64_t read_tag(const uint8_t* workspace, int64_t numel) {
  uint64_t tag;
  memcpy(&tag, workspace + ceil_div(numel, 8), kTagBytes);
  return tag;
}

// How a dense tensor's axes lie in memory. Axes of extent 1 are left out.
struct AxisOrder {
  static constexpr int kMaxAxes = 2 * kTagBytes;

  // Four bits for each place in memory, outermost first: the axis that lies there.
  uint64_t tag;
  int axes;
  int64_t extents[kMaxAxes], strides[kMaxAxes];

  static DN_INLINE int axis_at(uint64_t tag, int place) { return tag >> 4 * place & 15; }

  // Release 0.1.0 wrote 0 whatever the order, and its workspaces are in the order of their hint,
  // which is backward's. No order of two axes or more has that tag.
  DN_INLINE bool matches(uint64_t other) const { return other == tag || other == 0; }

  // Where the element at `index` lies in the order that `other` names. A tag that forward did not
  // write for this shape can give any number.
  DN_INLINE uint64_t position(uint64_t index, uint64_t other) const {
    uint64_t result = 0;
#ifdef __CUDACC__
#pragma unroll 1
#endif
    for (int place = 0; place < axes; ++place) {
      const int axis = axis_at(other, place);
      if (axis < axes) result = result * extents[axis] + index / strides[axis] % extents[axis];
    }
    return result;
  }
};

}  // namespace dnnl_norm
