#include "cpu/schedule.h"

namespace dnnl_norm::cpu {
namespace {

#define kAhead KNOB("MA", 512)

void run_channels(const Partition& p, const Phases& phases, Range own, bool maps) {
  const int64_t inner = p.shape.inner;
  for (int64_t first = own.begin; first < own.end; first += p.group) {
    const Range channels{first, std::min(own.end, first + p.group)};
    for_each_block(channels, [&](Range block) { phases.prepare(block); });
    for (int64_t chunk = 0; chunk < p.chunks; ++chunk) phases.sum(channels, chunk);
    for_each_block(channels, [&](Range block) { phases.finish(block); });
    if (!maps) continue;
    const int64_t ahead = KNOB("NEXT", 0) ? p.group * inner : KNOB("GA", 256);
    // Backwards, to start on what the sums left in cache.
    for (int64_t row = p.rows; row-- > 0;) {
      const int64_t start = row * p.period;
      phases.map({start + channels.begin * inner, start + channels.end * inner}, ahead);
    }
  }
}

void sum_tiles(Context& context, const Partition& p, const Phases& phases) {
  for_each_block({0, p.shape.channels}, [&](Range block) { phases.prepare(block); });
  run_tasks(context, p.tasks, [&](int task) {
    const Range tiles = p.task_tiles(task);
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
      if (p.planar) {  // The pieces of a plane are adjacent, so they go before the next channel.
        const int64_t plane = tile / p.pieces;
        phases.sum(p.group_channels(plane % p.groups), plane / p.groups * p.pieces + tile % p.pieces);
      } else {
        phases.sum(p.group_channels(tile % p.groups), tile / p.groups);
      }
    }
  });
}

void finish_channels(Context& context, const Partition& p, const Phases& phases, bool sums) {
  const int64_t channels = p.shape.channels;
  const int tasks = std::min<int64_t>(task_count(p.tasks, channels * (32 + sums * 4 * p.chunks)),
                                      ceil_div(channels, kChannelBlock));
  run_tasks(context, tasks, [&](int task) {
    for_each_block(share(channels, tasks, task, kChannelBlock),
                   [&](Range block) { phases.finish(block); });
  });
}

void map_elements(Context& context, const Partition& p, const Phases& phases, bool backwards) {
  constexpr int64_t kSegment = 65536;
  run_tasks(context, p.tasks, [&](int task) {
    const Range own = p.task_elements(task);
    if (!backwards) return phases.map(own, kAhead);
    for (int64_t segment = ceil_div(own.size(), kSegment); segment-- > 0;) {
      const int64_t first = own.begin + segment * kSegment;
      phases.map({first, std::min(own.end, first + kSegment)}, kAhead);
    }
  });
}

}  // namespace

void run_phases(Context& context, const Partition& partition, const Phases& phases, bool sums,
                bool maps) {
  if (sums && partition.by_channel) {
    return run_tasks(context, partition.tasks, [&](int task) {
      run_channels(partition, phases, partition.task_channels(task), maps);
    });
  }
  if (sums) sum_tiles(context, partition, phases);
  finish_channels(context, partition, phases, sums);
  if (maps) map_elements(context, partition, phases, /*backwards=*/sums);
}

}  // namespace dnnl_norm::cpu
