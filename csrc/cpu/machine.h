// How work is spread over threads, and when stores should bypass the cache.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "common/backend.h"
#include "cpu/vector.h"

namespace dnnl_norm::cpu {

#define KNOB(name, dflt) ([]{ const char* s = getenv(name); return s ? atol(s) : (long)(dflt); }())

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

// Piece `index` of [0, total) cut into `pieces`, at multiples of `unit`.
inline Range share(int64_t total, int64_t pieces, int64_t index, int64_t unit = 1) {
  const int64_t units = ceil_div(total, unit);
  return {std::min(total, units * index / pieces * unit),
          std::min(total, units * (index + 1) / pieces * unit)};
}

// How many threads are worth waking for `work`, counted in elements.
inline int task_count(int threads, int64_t work) {
  constexpr int64_t kGrain = 16384;
  return static_cast<int>(std::clamp<int64_t>(work / kGrain, 1, threads));
}

template <class Body>
void run_tasks(Context& context, int count, const Body& body) {
  const auto task = [](const void* closure, int index) {
    (*static_cast<const Body*>(closure))(index);
    finish_streaming();
  };
  if (count == 1) return task(&body, 0);
  context.run_tasks(count, task, &body);
}

inline int64_t last_level_cache_bytes() {
#ifdef _SC_LEVEL3_CACHE_SIZE
  static const int64_t reported = sysconf(_SC_LEVEL3_CACHE_SIZE);
  if (reported > 0) return reported;
#endif
  return int64_t{32} << 20;
}

// Streaming saves reading an output's lines before they are written. It pays when the output would
// not stay in this process's share of the cache anyway.
inline bool should_stream(const void* output, int64_t bytes, int threads) {
  const int64_t cache = std::min(last_level_cache_bytes(), (int64_t{16} << 20) * threads);
  return bytes >= cache / KNOB("SD", 4) && reinterpret_cast<uintptr_t>(output) % 64 == 0;
}

}  // namespace dnnl_norm::cpu
