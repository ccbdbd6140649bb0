// Divides a loop among torch's CPU threads.
#pragma once

#include <algorithm>

#include "ops/context.h"

namespace dnnl_norm::compact {

// Calls body(begin, end) on disjoint ranges that cover [0, count). An item has `width` elements.
template <class Body>
void for_ranges(int64_t count, int64_t width, const Body& body) {
  constexpr int64_t kElementsPerThread = 32768;  // Fewer take less time than waking a thread.
  DeviceContext context(c10::kCPU);
  const int tasks = std::clamp<int64_t>(count * width / kElementsPerThread, 1, context.threads);
  const auto task = [&](int index) { body(count * index / tasks, count * (index + 1) / tasks); };
  if (tasks == 1) return task(0);
  context.run_tasks(
      tasks,
      [](const void* closure, int index) { (*static_cast<decltype(&task)>(closure))(index); },
      &task);
}

}  // namespace dnnl_norm::compact
