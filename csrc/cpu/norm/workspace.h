// Reading and writing the workspace's bits. common/workspace.h has their format.
#pragma once

#include "common/backend.h"
#include "cpu/range.h"
#include "cpu/simd/vector.h"

namespace dnnl_norm::cpu {

// The workspace itself if its bits are in this order, and else a copy whose bits are.
const uint8_t* bits_in_order(Context& context, const uint8_t* workspace, const AxisOrder& order,
                             int64_t numel);

// Copies the first `count` bits of `from`, which has four bytes to spare, to those from `index` on.
void copy_bits(const uint8_t* from, int64_t count, uint8_t* workspace, int64_t index);

// The bits of `elements`, from the start of a byte: in the workspace itself, or else in a copy.
const uint8_t* bits_from(Context& context, const uint8_t* workspace, Range elements);

// The bits from `index` on, at least 25 of them. The workspace's tag makes that safe.
DN_INLINE unsigned read_bits(const uint8_t* workspace, int64_t index) {
  return read<uint32_t>(workspace + (index >> 3)) >> (index & 7);
}

// A whole, aligned vector's bits. Vectors shorter than a byte come in order, from one thread.
template <int kLanes>
DN_INLINE void write_bits(uint8_t* workspace, int64_t index, unsigned bits, Full) {
  uint8_t* to = workspace + (index >> 3);
  if constexpr (kLanes == 16) {
    write(to, static_cast<uint16_t>(bits));
  } else {
    *to = kLanes == 8 || index % 8 == 0 ? bits : *to | bits << index % 8;
  }
}

// The end of a run may share its byte with another thread's run.
template <int kLanes>
DN_INLINE void write_bits(uint8_t* workspace, int64_t index, unsigned bits, int count) {
  unsigned own = ((1u << count) - 1) << index % 8;
  bits = bits << index % 8 & own;
  for (uint8_t* to = workspace + (index >> 3); own; ++to, own >>= 8, bits >>= 8) {
    if ((own & 0xff) == 0xff) {
      *to = static_cast<uint8_t>(bits);
    } else {
      __atomic_fetch_and(to, static_cast<uint8_t>(~own), __ATOMIC_RELAXED);
      __atomic_fetch_or(to, static_cast<uint8_t>(bits), __ATOMIC_RELAXED);
    }
  }
}

}  // namespace dnnl_norm::cpu
