// How work is spread over threads.
#pragma once

#include <algorithm>

#include "common/backend.h"
#include "cpu/simd/simd.h"

namespace dnnl_norm::cpu {

// How many threads are worth waking for `work`, counted in elements.
inline int task_count(int threads, int64_t work) {
  constexpr int64_t kGrain = 16384;
  return static_cast<int>(std::clamp<int64_t>(work / kGrain, 1, threads));
}

template <class Body>
void run_tasks(Context& context, int count, const Body& body) {
  const auto task = [](const void* closure, int index) {
    (*static_cast<const Body*>(closure))(index);
    Isa::finish_streaming();
  };
  if (count == 1) return task(&body, 0);
  context.run_tasks(count, task, &body);
}

}  // namespace dnnl_norm::cpu
