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

// The values of one sample, where each may have its own.
ChannelVector of_sample(ChannelVector vector, int64_t sample);
void load_channels(const ChannelVector& from, Range channels, double* to, double if_absent = 0);
// Does nothing if `to` is absent.
void store_channels(const ChannelVector& to, Range channels, const double* from);
// Moves one block of `running` towards `batch` times `factor`.
void update_running(const ChannelVector& running, Range channels, const double* batch,
                    double factor, double momentum);

// One parameter's gradient in a norm with groups, which comes in as sums for each cell. Where all
// samples share the parameter, each batch of samples has a row for its part until finish() adds
// them.
class ParameterGradient {
 public:
  ParameterGradient(Context& context, const ChannelVector& to, int64_t channels, int64_t batches)
      : to_(to),
        channels_(channels),
        batches_(batches),
        parts_(to.data && !to.sample_stride ? context.allocate<double>(batches * channels)
                                            : nullptr) {}

  bool is_wanted() const { return to_.data; }
  // `sums` has a row of `channels` for each of `samples`.
  void collect(int64_t batch, Range samples, Range channels, const double* sums) const;
  void finish() const;

 private:
  const ChannelVector& to_;
  const int64_t channels_, batches_;
  double* const parts_;
};

// Rows of coefficients. A planar table has an entry per channel. Any other has one per column, and
// wraps round by two vectors, so that a load may start at any column. Where tasks take whole bands
// of columns, each has room for just its current band, which it reaches through around().
template <class A>
class Table {
 public:
  Table() = default;
  Table(Context& context, const Partition& partition, int rows)
      : partition_(&partition),
        repeat_(partition.planar ? 1 : partition.shape.inner),
        pitch_(round_up((by_band() ? partition.band : partition.shape.channels) * repeat_ *
                            partition.fold,
                        kMaxLanes) +
               2 * kMaxLanes),
        size_(rows * pitch_),
        data_(context.allocate<A>(size_ * (by_band() ? partition.tasks : 1))) {}

  // The table to use for `channel` and the rest of its band.
  Table around(int64_t channel) const {
    Table table = *this;
    if (by_band()) {
      const auto [task, first] = partition_->band_of(channel);
      table.data_ += task * size_ - first * repeat_;
    }
    return table;
  }

  Table around_element(int64_t index) const {
    return by_band() ? around(index % partition_->period / repeat_) : *this;
  }

  const A* row(int index) const { return data_ + index * pitch_; }
  A get(int index, int64_t channel) const { return row(index)[channel * repeat_]; }

  // The block that starts at channel 0 also fills the wrapped part.
  void set(int index, Range channels, const A* values) const;

 private:
  bool by_band() const { return partition_->by_channel && !partition_->planar; }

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
