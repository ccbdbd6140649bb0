#include "cpu/norm/workspace.h"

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

const uint8_t* bits_from(Context& context, const uint8_t* workspace, Range elements) {
  const uint8_t* const from = workspace + elements.begin / 8;
  const int shift = elements.begin % 8;
  if (shift == 0) return from;
  uint8_t* const bits = context.allocate<uint8_t>(workspace_bytes(elements.size()));
  for (int64_t n = 0; n < ceil_div(elements.size(), 8); ++n) {
    bits[n] = from[n] >> shift | from[n + 1] << (8 - shift);
  }
  return bits;
}

void copy_bits(const uint8_t* from, int64_t count, uint8_t* workspace, int64_t index) {
  const int head = static_cast<int>(std::min(count, -index & 7));
  const int64_t bytes = (count - head) / 8, done = head + 8 * bytes;
  uint8_t* const to = workspace + (index + head) / 8;
  if (head) {
    write_bits<8>(workspace, index, from[0], head);
    for (int64_t n = 0; n < bytes; ++n) to[n] = from[n] >> head | from[n + 1] << (8 - head);
  } else {
    std::copy_n(from, bytes, to);
  }
  if (done == count) return;
  write_bits<8>(workspace, index + done, read_bits(from, done), static_cast<int>(count - done));
}

}  // namespace dnnl_norm::cpu
