#include "cpu/norm/workspace.h"

#include "cpu/range.h"
#include "cpu/tasks.h"

namespace dnnl_norm::cpu {

const uint8_t* bits_in_order(Context& context, const uint8_t* workspace, const AxisOrder& order,
                             int64_t numel) {
  const uint64_t tag = read_tag(workspace, numel);
  if (order.matches(tag)) return workspace;
  uint8_t* const bits = context.allocate<uint8_t>(workspace_bytes(numel));
  std::fill_n(bits, workspace_bytes(numel), 0);
  // Along the innermost axis, the other order's positions are evenly spaced.
  const int64_t length = order.extents[AxisOrder::axis_at(order.tag, order.axes - 1)];
  const uint64_t step = order.position(1, tag);
  const int tasks = task_count(context.threads, numel);
  run_tasks(context, tasks, [&](int task) {
    const Range own = share(numel, tasks, task, 8);
    for (int64_t i = own.begin; i < own.end;) {
      const int64_t end = std::min(own.end, (i / length + 1) * length);
      for (uint64_t from = order.position(i, tag); i < end; ++i, from += step) {
        bits[i >> 3] |= (workspace[from >> 3] >> (from & 7) & 1) << (i & 7);
      }
    }
  });
  return bits;
}

}  // namespace dnnl_norm::cpu
