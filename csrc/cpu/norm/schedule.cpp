#include "cpu/norm/schedule.h"

namespace dnnl_norm::cpu {
namespace {

// Memory stays busy throughout: each pass over a band prefetches half of the next band.
void run_channels(const Partition& p, const Phases& phases, Range own, bool sums, bool maps) {
  const int64_t inner = p.shape.inner;
  constexpr int64_t kLargestCachedBand = 1 << 19;
  const bool split_prefetch = p.planar && p.band * p.shape.per_channel() <= kLargestCachedBand;
  // Rows this far apart start at the same lane, so they can be streams of one loop.
  const int64_t step = kMaxLanes / std::gcd(p.period, kMaxLanes), block_rows = kStreams * step;
  for (int64_t first = own.begin; first < own.end; first += p.band) {
    const Range channels{first, std::min(own.end, first + p.band)};
    if (sums) {
      for_each_block(channels, [&](Range block) { phases.prepare(block); });
      for (int64_t chunk = 0; chunk < p.chunks; ++chunk) {
        const auto sum = [&](Range tile) { phases.sum(tile, chunk, split_prefetch); };
        p.planar ? for_each_block(channels, sum) : sum(channels);
      }
    }
    phases.finish(channels);
    // Backwards, to start on what the sums left in cache.
    for (int64_t end = maps ? p.rows : 0; end > 0; end -= block_rows) {
      const int64_t begin = std::max<int64_t>(0, end - block_rows);
      for (int64_t row = std::min(end, begin + step); row-- > begin;) {
        const int64_t start = row * p.period;
        const Range run{start + channels.begin * inner, start + channels.end * inner};
        const auto ahead = Lookahead::split(run.begin, run.end + run.size() / 2);
        phases.map({run, ceil_div(end - row, step), step * p.period},
                   split_prefetch ? std::optional(ahead) : std::nullopt);
      }
    }
  }
}

void sum_tiles(Context& context, const Partition& p, const Phases& phases) {
  for_each_block({0, p.shape.channels}, [&](Range block) { phases.prepare(block); });
  run_tasks(context, p.tasks, [&](int task) {
    const Range tiles = p.task_tiles(task);
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
      const auto [channels, chunk] = p.tile(tile);
      phases.sum(channels, chunk, /*split_prefetch=*/false);
    }
  });
}

void finish_channels(Context& context, const Partition& p, const Phases& phases, bool sums) {
  const int64_t channels = p.shape.channels, unit = std::lcm(kChannelBlock, p.pooled);
  const int tasks = std::min<int64_t>(task_count(p.tasks, channels * (32 + sums * 4 * p.chunks)),
                                      ceil_div(channels, unit));
  run_tasks(context, tasks, [&](int task) { phases.finish(share(channels, tasks, task, unit)); });
}

// The first multiple of `unit` from `least` on that spreads streams evenly over the places in a
// page, if there is one that costs little. can_interleave() says why that matters.
int64_t stream_gap(int64_t least, int64_t unit, int64_t element_bytes) {
  constexpr int64_t kSpacing = kPageBytes / kStreams;
  const auto unevenness = [&](int64_t gap) {
    return std::abs(gap * element_bytes % (2 * kSpacing) - kSpacing);
  };
  int64_t best = round_up(least, unit);
  const int64_t most = best + std::min(least / 8, 32 * unit);
  for (int64_t gap = best + unit; gap <= most; gap += unit) {
    if (unevenness(gap) < unevenness(best)) best = gap;
  }
  return best;
}

// Backwards by blocks, to start on what the sums, or the layer before, left in cache.
void map_elements(Context& context, const Partition& p, const Phases& phases) {
  constexpr int64_t kLongStream = 524288;
  const int64_t unit = std::lcm(p.period, 2 * kMaxLanes);  // Whole lines, even in half precision.
  run_tasks(context, p.tasks, [&](int task) {
    const Range own = p.task_elements(task);
    if (own.size() == 0) return;
    const int64_t least = std::min(ceil_div(own.size(), kStreams), kLongStream);
    const int64_t gap = stream_gap(least, unit, phases.element_bytes());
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
      run_channels(partition, phases, partition.task_channels(task), sums, maps);
    });
  }
  if (sums) sum_tiles(context, partition, phases);
  finish_channels(context, partition, phases, sums);
  if (maps) map_elements(context, partition, phases);
}

}  // namespace dnnl_norm::cpu
