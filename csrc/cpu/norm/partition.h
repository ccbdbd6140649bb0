// How one sample's problem is cut into tiles, and the tiles dealt to threads.
//
// A band is some neighbouring channels, and a chunk is some of their positions. A tile is one band
// times one chunk. Chunks depend on the shape alone and are added up in order, so sums have the
// same bits for any number of threads.
#pragma once

#include <numeric>

#include "common/norm.h"
#include "cpu/norm/streams.h"
#include "cpu/tasks.h"

namespace dnnl_norm::cpu {

// The most lanes in a vector of any instruction set.
inline constexpr int64_t kMaxLanes = 16;
// Per-channel arithmetic takes this many channels at a time.
inline constexpr int64_t kChannelBlock = 64;
inline constexpr int64_t kMaxTileColumns = 2048;

struct Partition {
  Shape shape;
  int64_t pooled;  // So many channels are finished together: a group's, or else 1.
  // Planar: a vector lies within one channel, or two. Otherwise the tensor is a matrix of `rows`
  // by `period` columns, and each lane has its own channel.
  bool planar;
  int64_t fold = 1;  // Narrow rows are joined, so that they fill whole vectors.
  int64_t period, rows;

  int64_t chunk_rows, chunks;
  int64_t piece = 0, pieces = 1;  // A long plane is cut into `pieces` of `piece` elements.

  int tasks;
  int64_t band, bands;    // The channels in a band, and the number of bands.
  int64_t alignment = 1;  // A multiple of `pooled` that, if it can, fills whole vectors.
  // Each thread takes whole channels, and makes both passes over a band while it is in cache.
  bool by_channel = false;

  Partition(const Shape& shape, int threads, bool two_passes, int64_t group_size = 0)
      : shape(shape),
        pooled(std::max<int64_t>(group_size, 1)),
        planar(prefers_planes(shape)),
        period(shape.channels * shape.inner),
        rows(shape.outer),
        tasks(task_count(threads, shape.numel() + 32 * shape.channels)) {
    planar ? cut_planes(two_passes) : cut_columns();
    bands = ceil_div(shape.channels, band);
  }

  int64_t tiles() const { return bands * chunks; }

  struct Tile {
    Range channels;
    int64_t chunk;
  };

  // Tiles are numbered in memory order: the pieces of a plane come before the next channel.
  Tile tile(int64_t index) const {
    const int64_t plane = index / pieces, first = plane % bands * band;
    return {{first, std::min(shape.channels, first + band)},
            plane / bands * pieces + index % pieces};
  }

  Range chunk_row_range(int64_t chunk) const {
    const int64_t first = chunk / pieces * chunk_rows;
    return {first, std::min(rows, first + chunk_rows)};
  }

  Range chunk_piece(int64_t chunk) const {
    const int64_t first = chunk % pieces * piece;
    return {first, std::min(shape.inner, first + piece)};
  }

  // A task's work if `by_channel`.
  Range task_channels(int task) const { return share(shape.channels, tasks, task, alignment); }
  // The task that has `channel` then, and the first channel of its band.
  std::pair<int, int64_t> band_of(int64_t channel) const {
    const int task = ((channel / alignment + 1) * tasks - 1) / ceil_div(shape.channels, alignment);
    return {task, channel - (channel - task_channels(task).begin) % band};
  }
  // Otherwise its work in each pass. The two cover nearly the same memory.
  Range task_tiles(int task) const { return share(tiles(), tasks, task); }
  Range task_elements(int task) const { return share(shape.numel(), tasks, task, 512); }

 private:
  static constexpr int64_t kFewRows = 16;

  // In planes of little more than a vector, nearly every vector spans two channels and has to blend
  // their coefficients. A table of columns costs less than that, if enough rows share it.
  static bool prefers_planes(const Shape& shape) {
    const bool straddles = shape.inner > kMaxLanes && shape.inner < kMaxLanes * 3 / 2;
    return shape.inner >= kMaxLanes && !(straddles && shape.outer > kFewRows);
  }

  void cut_planes(bool two_passes) {
    // Short enough to sum in float, long enough to hide the sum across lanes.
    constexpr int64_t kChunk = 4096;
    constexpr int64_t kRun = 1024;  // Contiguous elements that memory serves at full speed.
    // Rows go kStreams at a time, unless a few left over would unbalance the chunks.
    const int64_t unit = rows % kStreams == 0 || rows > 8 * kStreams ? kStreams : 1;
    piece = round_up(even_size(shape.inner, kChunk / unit), kMaxLanes);
    pieces = ceil_div(shape.inner, piece);
    chunk_rows = even_size(ceil_div(rows, unit), kChunk / unit / piece) * unit;
    chunks = ceil_div(rows, chunk_rows) * pieces;

    alignment = std::lcm(kMaxLanes / std::gcd(shape.inner, kMaxLanes), pooled);
    if (alignment * shape.inner > kChunk || !divides_well(alignment)) alignment = pooled;
    // A run that starts or ends inside a vector shares workspace bytes with its neighbours, which
    // only a long one can afford.
    const bool aligned = period % kMaxLanes == 0 && alignment * shape.inner % kMaxLanes == 0;
    by_channel = two_passes && divides_well(alignment) && (aligned || period >= kRun * tasks);
    if (by_channel) {
      band = round_up(ceil_div(kRun, shape.inner), alignment);
    } else {  // Wide tiles make long streams, but every task needs several tiles.
      const int64_t widest = pieces > 1 ? 1 : shape.channels * chunks / (16 * tasks);
      band = even_size(shape.channels, std::min(widest, kChannelBlock));
    }
  }

  bool divides_well(int64_t unit) const {
    const int64_t most = ceil_div(ceil_div(shape.channels, unit), tasks) * unit;
    return tasks == 1 || 8 * most * tasks <= 9 * shape.channels;
  }

  void cut_columns() {
    if (period < kChannelBlock) {
      // A small tensor is not worth a wide table.
      const int64_t whole_vectors = kMaxLanes / std::gcd(period, kMaxLanes);
      fold = shape.numel() < 4096 ? ceil_div(kMaxLanes, period)
                                  : round_up(ceil_div(128, period), whole_vectors);
      fold = std::min(fold, rows);
    }
    period *= fold;
    rows /= fold;  // The last chunk takes what is left over.
    // Enough rows that a chunk's partial sums cost little beside its data.
    const int64_t least = std::max<int64_t>(128 / shape.inner, ceil_div(4096, period));
    chunk_rows = std::max(ceil_div(rows, 128), least);
    chunk_rows = round_up(even_size(rows, chunk_rows), least < 64 ? 8 : 32);
    chunks = ceil_div(rows, chunk_rows);

    const int64_t widest = kMaxTileColumns / shape.inner / kMaxLanes * kMaxLanes;
    const int64_t wanted = tasks == 1 ? 1 : ceil_div(4 * int64_t{tasks}, chunks);
    const int64_t count = std::max(wanted, ceil_div(shape.channels, widest));
    band = fold > 1 ? shape.channels : round_up(ceil_div(shape.channels, count), kMaxLanes);

    // A table of all the columns would outgrow so few rows, and the cache.
    constexpr int64_t kBandColumns = 1024;
    if (rows <= kFewRows && period > kMaxTileColumns && kMaxLanes % pooled == 0 &&
        divides_well(kMaxLanes)) {
      by_channel = true;
      alignment = kMaxLanes;
      band = kBandColumns / shape.inner / kChannelBlock * kChannelBlock;
    }
  }
};

}  // namespace dnnl_norm::cpu
