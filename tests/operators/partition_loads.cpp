// Reads lines of "outer channels inner threads two_passes", and prints for each how evenly the CPU
// kernels share the work: the busiest task's load as a multiple of the average over all threads,
// for BatchNorm's two passes and for LRN across channels.
#include <cstdio>

#include "cpu/lrn/tiling.h"
#include "cpu/norm/partition.h"

using namespace dnnl_norm;
using namespace dnnl_norm::cpu;

// Negative unless the loads add up to the whole tensor.
template <class Load>
double imbalance(int tasks, int threads, int64_t numel, Load load) {
  int64_t most = 0, total = 0;
  for (int task = 0; task < tasks; ++task) {
    most = std::max(most, load(task));
    total += load(task);
  }
  return total == numel ? static_cast<double>(most) * threads / numel : -1;
}

int64_t tile_size(const Partition& p, int64_t tile) {
  const auto [channels, chunk] = p.tile(tile);
  const Range rows = p.chunk_row_range(chunk);
  if (p.planar) return channels.size() * rows.size() * p.chunk_piece(chunk).size();
  const int64_t end = rows.end == p.rows ? p.shape.outer : rows.end * p.fold;
  return channels.size() * (end - rows.begin * p.fold) * p.shape.inner;
}

template <class Size>
int64_t total_size(Range tiles, Size size) {
  int64_t total = 0;
  for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) total += size(tile);
  return total;
}

int main() {
  long outer, channels, inner;
  int threads, two_passes;
  while (scanf("%ld %ld %ld %d %d", &outer, &channels, &inner, &threads, &two_passes) == 5) {
    const Partition p({outer, channels, inner}, threads, two_passes);
    const int64_t numel = p.shape.numel();
    const auto whole_channels = [&](int task) {
      return p.task_channels(task).size() * outer * inner;
    };
    const double sums = imbalance(p.tasks, threads, numel, [&](int task) {
      if (p.by_channel) return whole_channels(task);
      return total_size(p.task_tiles(task), [&](int64_t tile) { return tile_size(p, tile); });
    });
    const double maps = imbalance(p.tasks, threads, numel, [&](int task) {
      return p.by_channel ? whole_channels(task) : p.task_elements(task).size();
    });

    float result;
    const Lrn args{DType::kFloat32, outer,   inner,  1, {channels}, 2, 2, 1, 1, 1,
                   nullptr,         nullptr, &result};
    const LrnTiling tiling(args, threads);
    const double lrn = imbalance(tiling.tasks(), threads, numel, [&](int task) {
      return total_size(share(tiling.tiles(), tiling.tasks(), task), [&](int64_t tile) {
        LrnTiling::Box box;
        tiling.locate(tile, box);
        return box.range[0].size() * box.range[1].size() * box.range[2].size();
      });
    });
    printf("%f %f %f\n", sums, maps, lrn);
  }
}
