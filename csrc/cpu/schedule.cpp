#include "cpu/schedule.h"

namespace dnnl_norm::cpu {
namespace {

// Memory stays busy throughout: each pass over a group prefetches half of the next group.
void run_channels(const Partition& p, const Phases& phases, Range own) {
  const int64_t inner = p.shape.inner;
  constexpr int64_t kLargestCachedGroup = 1 << 19;
  const bool half_pace = p.group * p.shape.per_channel() <= kLargestCachedGroup;
  const int64_t streams = p.period % kMaxLanes == 0 ? kStreams : 1;
  for (int64_t first = own.begin; first < own.end; first += p.group) {
    const Range channels{first, std::min(own.end, first + p.group)};
    for_each_block(channels, [&](Range block) { phases.prepare(block); });
    for (int64_t chunk = 0; chunk < p.chunks; ++chunk) phases.sum(channels, chunk, half_pace);
    for_each_block(channels, [&](Range block) { phases.finish(block); });
    // Backwards, to start on what the sums left in cache.
    for (int64_t end = p.rows; end > 0; end -= streams) {
      const int64_t count = std::min(end, streams), start = (end - count) * p.period;
      const Range run{start + channels.begin * inner, start + channels.end * inner};
      const auto ahead = Lookahead::halfway(run.begin, run.end + run.size() / 2);
      phases.map({run, count, p.period}, half_pace ? std::optional(ahead) : std::nullopt);
    }
  }
}

void sum_tiles(Context& context, const Partition& p, const Phases& phases) {
  for_each_block({0, p.shape.channels}, [&](Range block) { phases.prepare(block); });
  run_tasks(context, p.tasks, [&](int task) {
    const Range tiles = p.task_tiles(task);
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
      const auto [channels, chunk] = p.tile(tile);
      phases.sum(channels, chunk, /*half_pace=*/false);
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

// Backwards by blocks, to start on what the sums, or the layer before, left in cache.
void map_elements(Context& context, const Partition& p, const Phases& phases) {
  constexpr int64_t kLongStream = 524288;
  const int64_t unit = std::lcm(p.period, kMaxLanes);
  run_tasks(context, p.tasks, [&](int task) {
    const Range own = p.task_elements(task);
    if (own.size() == 0) return;
    // An odd number of units helps to keep the streams in different sets of the cache.
    const int64_t gap =
        unit * std::min(ceil_div(own.size(), kStreams * unit), kLongStream / unit | 1);
    for (int64_t block = ceil_div(own.size(), kStreams * gap); block-- > 0;) {
      const int64_t first = own.begin + block * kStreams * gap;
      const int64_t size = std::min(kStreams * gap, own.end - first);
      // In a short block, the last stream ends early, at the place of `middle` in the first.
      const int64_t count = size / gap, middle = first + size % gap;
      if (count) phases.map({{middle, first + gap}, count, gap}, std::nullopt);
      if (first < middle) phases.map({{first, middle}, count + 1, gap}, std::nullopt);
    }
  });
}

}  // namespace

void run_phases(Context& context, const Partition& partition, const Phases& phases, bool sums,
                bool maps) {
  if (partition.by_channel) {
    return run_tasks(context, partition.tasks, [&](int task) {
      run_channels(partition, phases, partition.task_channels(task));
    });
  }
  if (sums) sum_tiles(context, partition, phases);
  finish_channels(context, partition, phases, sums);
  if (maps) map_elements(context, partition, phases);
}

}  // namespace dnnl_norm::cpu
