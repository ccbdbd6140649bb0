// When stores should bypass the cache.
#pragma once

#include <algorithm>
#include <cstdint>

namespace dnnl_norm::cpu {

// Streaming saves reading an output's lines before they are written. It pays once the output is
// well past the cores' own caches: a shared last level is little quicker than memory.
inline bool should_stream(const void* output, int64_t bytes, int threads) {
  const int64_t cached = std::clamp(2 * threads, 4, 32) * (int64_t{1} << 20);
  return bytes >= cached && reinterpret_cast<uintptr_t>(output) % 64 == 0;
}

}  // namespace dnnl_norm::cpu
