// How the loops keep memory busy: several streams at once, and prefetches ahead of each.
#pragma once

#include "cpu/range.h"
#include "cpu/simd/simd.h"

namespace dnnl_norm::cpu {

// A core draws more from memory through several streams than through one. Streams over the same
// channels also share their coefficients and their loops' overhead.
inline constexpr int kStreams = 4;

inline constexpr int64_t kPageBytes = 4096;

// `first`, and its copies every `gap` elements: `count` in all.
struct Streams {
  Range first;
  int64_t count, gap;
};

// What to prefetch while working on element i. A split prefetch fetches one stretch of memory over
// two passes, half in each, and so moves on by one element for every two that are worked on.
struct Lookahead {
  int64_t offset;
  bool split_prefetch = false;

  // For data that is read in order, straight from memory.
  template <class T>
  static Lookahead near(int64_t streams) {
    // Zen 3, with AVX2, is up to 5% quicker at the shorter distance. The longer suits Zen 5.
    const int64_t bytes =
        kVectorBytes == 32 ? 2048 / streams : std::max<int64_t>(3072, 6144 / streams);
    return {bytes / static_cast<int64_t>(sizeof(T))};
  }

  // While working from `start` on, a split prefetch from `target` on.
  static Lookahead split(int64_t start, int64_t target) { return {target - (start >> 1), true}; }

  // The same, for a stream that lies `shift` further on.
  Lookahead moved(int64_t shift) const {
    return {offset + split_prefetch * (shift >> 1), split_prefetch};
  }

  DN_INLINE int64_t operator()(int64_t i) const { return (i >> int{split_prefetch}) + offset; }
};

}  // namespace dnnl_norm::cpu
