// A mask as the loops read it, for host and device: a bit for each element, in the workspace's
// order.
//
// So a masked call takes the same walk as any other, whatever the mask's pattern, and only clears
// the lanes that do not count.
#pragma once

#include "common/norm.h"

namespace dnnl_norm {

// Gives those bits, from element `index` on. Past the end they are 0.
class MaskReader {
 public:
  DN_INLINE MaskReader(const uint8_t* mask, const Shape& shape, int64_t index)
      : channels_(shape.channels),
        inner_(shape.inner),
        row_(mask + index / inner_ / channels_ * inner_),
        end_(mask + shape.per_channel()),
        channel_(index / inner_ % channels_),
        offset_(index % inner_) {}

  DN_INLINE uint8_t next_byte() {
    if (row_ < end_ && offset_ + 8 < inner_) {
      constexpr uint64_t kLow = 0x7f7f7f7f7f7f7f7f;
      uint64_t eight;
      memcpy(&eight, row_ + offset_, 8);
      offset_ += 8;
      // The top bit of each byte says whether it is nonzero, and the product gathers those.
      return ((((eight & kLow) + kLow) | eight) & ~kLow) * 0x0002040810204081 >> 56;
    }
    if (row_ < end_ && inner_ == 1 && channel_ + 8 <= channels_) {
      const uint8_t bits = *row_ ? 0xff : 0;
      pass_channels(8);
      return bits;
    }
    unsigned bits = 0;
    for (int bit = 0; bit < 8 && row_ < end_; ++bit) {
      bits |= unsigned{row_[offset_] != 0} << bit;
      if (++offset_ == inner_) offset_ = 0, pass_channels(1);
    }
    return static_cast<uint8_t>(bits);
  }

 private:
  DN_INLINE void pass_channels(int count) {
    if ((channel_ += count) == channels_) channel_ = 0, row_ += inner_;
  }

  const int64_t channels_, inner_;
  const uint8_t *row_, *const end_;
  int64_t channel_, offset_;
};

DN_INLINE bool element_counts(const uint8_t* mask_bits, int64_t index) {
  return !mask_bits || mask_bits[index >> 3] >> (index & 7) & 1;
}

}  // namespace dnnl_norm
