// Per-channel values: reading and writing the caller's, and laying ours out for the vector loops.
#pragma once

#include "cpu/norm/partition.h"

namespace dnnl_norm::cpu {

// Values for up to kChannelBlock channels.
template <class A>
using Block = A[kChannelBlock];

template <class Visit>
void for_each_block(Range channels, Visit visit) {
  for (int64_t first = channels.begin; first < channels.end; first += kChannelBlock) {
    visit(Range{first, std::min(channels.end, first + kChannelBlock)});
  }
}

void load_channels(const ChannelVector& from, Range channels, double* to, double if_absent = 0);
// Does nothing if `to` is absent.
void store_channels(const ChannelVector& to, Range channels, const double* from);
// Moves one block of `running` towards `batch` times `factor`.
void update_running(const ChannelVector& running, Range channels, const double* batch,
                    double factor, double momentum);

// Rows of coefficients. A planar table has an entry per channel. Any other has one per column, and
// wraps round by two vectors, so that a load may start at any column. Where tasks take whole groups
// of columns, each has room for just its current group, which it reaches through around().
template <class A>
class Table {
 public:
  Table() = default;
  Table(Context& context, const Partition& partition, int rows)
      : partition_(&partition),
        repeat_(partition.planar ? 1 : partition.shape.inner),
        pitch_(round_up((by_group() ? partition.group : partition.shape.channels) * repeat_ *
                            partition.fold,
                        kMaxLanes) +
               2 * kMaxLanes),
        size_(rows * pitch_),
        data_(context.allocate<A>(size_ * (by_group() ? partition.tasks : 1))) {}

  // The table to use for `channel` and the rest of its group.
  Table around(int64_t channel) const {
    Table table = *this;
    if (by_group()) {
      const auto [task, first] = partition_->group_of(channel);
      table.data_ += task * size_ - first * repeat_;
    }
    return table;
  }

  Table around_element(int64_t index) const {
    return by_group() ? around(index % partition_->period / repeat_) : *this;
  }

  const A* row(int index) const { return data_ + index * pitch_; }
  A get(int index, int64_t channel) const { return row(index)[channel * repeat_]; }

  // The block that starts at channel 0 also fills the wrapped part.
  void set(int index, Range channels, const A* values) const;

 private:
  bool by_group() const { return partition_->by_channel && !partition_->planar; }

  const Partition* partition_ = nullptr;
  int64_t repeat_ = 0, pitch_ = 0, size_ = 0;
  A* data_ = nullptr;
};

// Two sums per channel and chunk.
class PartialSums {
 public:
  PartialSums() = default;
  PartialSums(Context& context, const Partition& partition)
      : channels_(partition.shape.channels),
        chunks_(partition.chunks),
        data_(context.allocate<double>(2 * channels_ * chunks_)) {}

  double* first(int64_t chunk) const { return data_ + 2 * channels_ * chunk; }
  double* second(int64_t chunk) const { return first(chunk) + channels_; }

  void add_chunks(Range channels, double* __restrict firsts, double* __restrict seconds) const;

 private:
  int64_t channels_ = 0, chunks_ = 0;
  double* data_ = nullptr;
};

}  // namespace dnnl_norm::cpu
