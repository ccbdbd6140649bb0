// How work is spread over threads, and when stores should bypass the cache.
#pragma once

#include <algorithm>

#include "common/backend.h"
#include "cpu/vector.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace dnnl_norm::cpu {

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

// A core draws more from memory through several streams than through one. Streams over the same
// channels also share their coefficients and their loops' overhead.
inline constexpr int kStreams = 4;

inline constexpr int64_t kPageBytes = 4096;

// `first`, and its copies every `gap` elements: `count` in all.
struct Streams {
  Range first;
  int64_t count, gap;
};

// What to prefetch while working on element i. At half pace, two passes share one stretch.
struct Lookahead {
  int64_t offset;
  bool half_pace = false;

  // For data that is read in order, straight from memory.
  template <class T>
  static Lookahead near(int64_t streams) {
    // Zen 3, with AVX2, is up to 5% quicker at the shorter distance. The longer suits Zen 5.
    const int64_t bytes =
        kVectorBytes == 32 ? 2048 / streams : std::max<int64_t>(3072, 6144 / streams);
    return {bytes / static_cast<int64_t>(sizeof(T))};
  }

  // While working from `start` on, at half pace from `target` on.
  static Lookahead halfway(int64_t start, int64_t target) { return {target - (start >> 1), true}; }

  // The same, for a stream that lies `shift` further on.
  Lookahead moved(int64_t shift) const { return {offset + half_pace * (shift >> 1), half_pace}; }

  DN_INLINE int64_t operator()(int64_t i) const { return (i >> int{half_pace}) + offset; }
};

// Piece `index` of [0, total) cut into `pieces`, at multiples of `unit`.
inline Range share(int64_t total, int64_t pieces, int64_t index, int64_t unit = 1) {
  const int64_t units = ceil_div(total, unit);
  return {std::min(total, units * index / pieces * unit),
          std::min(total, units * (index + 1) / pieces * unit)};
}

// The largest size up to `most` that cuts `extent` into pieces of about one size.
inline int64_t even_size(int64_t extent, int64_t most) {
  return ceil_div(extent, ceil_div(extent, std::max<int64_t>(most, 1)));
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

// Streaming saves reading an output's lines before they are written. It pays once the output is
// well past the cores' own caches: a shared last level is little quicker than memory.
inline bool should_stream(const void* output, int64_t bytes, int threads) {
  const int64_t cached = std::clamp(2 * threads, 4, 32) * (int64_t{1} << 20);
  return bytes >= cached && reinterpret_cast<uintptr_t>(output) % 64 == 0;
}

// Streaming stores through several streams help Zen 3 and 4, but cost Zen 5 up to a quarter.
inline bool prefers_one_store_stream() {
#if defined(__x86_64__)
  static const bool is_zen5 = [] {
    constexpr unsigned kZen5Family = 0x1a;
    unsigned version = 0, unused;
    __get_cpuid(1, &version, &unused, &unused, &unused);
    return __builtin_cpu_is("amd") && (version >> 8 & 0xf) + (version >> 20 & 0xff) == kZen5Family;
  }();
  return is_zen5;
#else
  return false;
#endif
}

}  // namespace dnnl_norm::cpu
