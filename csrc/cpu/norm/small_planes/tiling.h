// How the tensor is cut into tiles of whole groups, and how those are dealt to threads.
//
// A sample is a matrix: one long row if it is planar, or a row for each position if it is
// channels-last. Either way a group is a span of neighbouring columns. A tile is a strip of whole
// groups in one sample, or several whole samples if those are short rows. A job is the same strip
// of several tiles in turn, which share their weights and the sums for the weights' gradients. Jobs
// depend on the shape alone and are added up in order, so the number of threads changes no bit.
#pragma once

#include <numeric>

#include "cpu/norm/partition.h"

namespace dnnl_norm::cpu::small_planes {

// How the loops go through a tile. A value that is the same in all of a vector's lanes is
// broadcast. Any other must first be spread over an array with an entry for each column.
enum class Walk {
  kRows,    // Along whole rows. The groups' values and the channels' are spread.
  kGroups,  // A group at a time. Only the channels' values are spread.
  kPlanes,  // A plane at a time. Nothing is spread, but each plane may end in a partial vector.
};

struct Tile {
  Range groups;   // Numbered through all samples.
  int64_t start;  // The index of its first element.
  int64_t columns;
};

struct Job {
  int64_t batch;  // Its number among the jobs on its strip.
  Range samples;
  Range groups;  // Within a sample.
};

struct Tiling {
  Shape shape;
  int64_t group_size;
  int64_t rows, width;  // Of a sample.
  int64_t span;         // A group's columns.
  int64_t groups;       // In a sample.
  int64_t joined;       // The samples in a tile.
  int64_t strip_groups, strips;
  int64_t batch_samples, batches;
  int tasks;
  Walk walk;

  Tiling(const NormProblem& problem, int threads)
      : shape(problem.shape),
        group_size(problem.group_size),
        rows(shape.outer),
        width(shape.channels * shape.inner),
        span(group_size * shape.inner),
        groups(shape.channels / group_size) {
    // A tile's coefficients should stay in the first level of cache, and its elements in the
    // second.
    constexpr int64_t kTileColumns = 512, kJobElements = 32768;
    constexpr int64_t kMostTilesPerJob = 64;  // Their sums are added in the compute type.
    joined = rows > 1 ? 1 : std::clamp<int64_t>(kTileColumns / width, 1, shape.samples);
    const int64_t most = std::max<int64_t>(std::min(kTileColumns, kJobElements / rows) / span, 1);
    const int64_t whole_vectors = kMaxLanes / std::gcd(span, kMaxLanes);
    strip_groups = even_size(groups, most);
    if (whole_vectors <= most)
      strip_groups = std::min(groups, round_up(strip_groups, whole_vectors));
    strips = ceil_div(groups, strip_groups);

    const int64_t tiles = std::min(kJobElements / (rows * most_columns()), kMostTilesPerJob);
    const bool shares_parameters = !problem.weight.sample_stride && !problem.bias.sample_stride;
    batch_samples = joined * even_size(ceil_div(shape.samples, joined), shares_parameters * tiles);
    batches = ceil_div(shape.samples, batch_samples);
    tasks = std::min<int64_t>(task_count(threads, shape.numel() + 16 * shape.samples * groups),
                              strips * batches);

    constexpr int64_t kTilesToRepaySpreading = 8;
    const bool spreading_pays = batch_samples >= kTilesToRepaySpreading * joined;
    walk = Walk::kRows;
    if (rows == 1 && (span % kMaxLanes == 0 || span > 3 * kMaxLanes)) walk = Walk::kGroups;
    if (rows == 1 && shape.inner >= (spreading_pays ? 4 * kMaxLanes : kMaxLanes * 3 / 2)) {
      walk = Walk::kPlanes;
    }
  }

  // How many entries a group and a channel have in the arrays of their values.
  int64_t group_entries() const { return walk == Walk::kRows ? span : 1; }
  int64_t channel_entries() const { return walk == Walk::kPlanes ? 1 : shape.inner; }

  int64_t most_groups() const { return joined * strip_groups; }
  int64_t most_columns() const { return most_groups() * span; }

  template <class Visit>
  void for_each_job(int task, Visit visit) const {
    const Range own = share(strips * batches, tasks, task);
    for (int64_t index = own.begin; index < own.end; ++index) {
      const int64_t batch = index / strips, sample = batch * batch_samples;
      const int64_t group = index % strips * strip_groups;
      visit(Job{batch,
                {sample, std::min(shape.samples, sample + batch_samples)},
                {group, std::min(groups, group + strip_groups)}});
    }
  }

  // The samples and the channels of a job's first tile, which no later one outgrows.
  Range first_samples(const Job& job) const {
    return {job.samples.begin, std::min(job.samples.end, job.samples.begin + joined)};
  }
  Range channels(const Job& job) const {
    return {job.groups.begin * group_size, job.groups.end * group_size};
  }

  // Calls visit(tile, how many elements further on the next tile probably starts).
  template <class Visit>
  void for_each_tile(const Job& job, Visit visit) const {
    for (int64_t sample = job.samples.begin; sample < job.samples.end; sample += joined) {
      const int64_t count = std::min(joined, job.samples.end - sample) * job.groups.size();
      const int64_t first = sample * groups + job.groups.begin;
      const Tile tile{{first, first + count},
                      sample * shape.per_sample() + job.groups.begin * span,
                      count * span};
      const bool stays_on_strip = sample + joined < job.samples.end || job.groups.end == groups;
      visit(tile, stays_on_strip
                      ? joined * shape.per_sample()
                      : tile.columns - (sample - job.samples.begin) * shape.per_sample());
    }
  }
};

}  // namespace dnnl_norm::cpu::small_planes
