#include "cpu/norm/channels.h"

#include "cpu/simd/simd.h"

namespace dnnl_norm::cpu {
namespace {

void add_rows(const double* rows, int64_t count, int64_t length, double* total) {
  if (total != rows) std::copy_n(rows, length, total);
  for (int64_t n = 1; n < count; ++n) {
    for (int64_t c = 0; c < length; ++c) total[c] += rows[n * length + c];
  }
}

}  // namespace

ChannelVector of_sample(ChannelVector vector, int64_t sample) {
  if (!vector.sample_stride) return vector;
  visit_float_type(vector.dtype, [&](auto element) {
    vector.data = static_cast<decltype(element)*>(vector.data) + sample * vector.sample_stride;
  });
  return vector;
}

void load_channels(const ChannelVector& from, Range channels, double* to, double if_absent) {
  const int64_t count = channels.size(), stride = from.stride;
  if (!from.data) return std::fill(to, to + count, if_absent);
  visit_float_type(from.dtype, [&](auto element) {
    const auto* data = static_cast<const decltype(element)*>(from.data) + channels.begin * stride;
    if (stride == 1) {
      for (int64_t c = 0; c < count; ++c) to[c] = widen(data[c]);
    } else {
      for (int64_t c = 0; c < count; ++c) to[c] = widen(data[c * stride]);
    }
  });
}

void store_channels(const ChannelVector& to, Range channels, const double* from) {
  if (!to.data) return;
  const int64_t count = channels.size(), stride = to.stride;
  visit_float_type(to.dtype, [&](auto element) {
    using T = decltype(element);
    T* data = static_cast<T*>(to.data) + channels.begin * stride;
    if (stride == 1) {
      for (int64_t c = 0; c < count; ++c) data[c] = narrow<T>(static_cast<Compute<T>>(from[c]));
    } else {
      for (int64_t c = 0; c < count; ++c) {
        data[c * stride] = narrow<T>(static_cast<Compute<T>>(from[c]));
      }
    }
  });
}

void update_running(const ChannelVector& running, Range channels, const double* batch,
                    double factor, double momentum) {
  Block<double> values;
  load_channels(running, channels, values);
  for (int64_t c = 0; c < channels.size(); ++c) {
    values[c] = moving_average(values[c], batch[c] * factor, momentum);
  }
  store_channels(running, channels, values);
}

void ParameterGradient::collect(int64_t batch, Range samples, Range channels,
                                const double* sums) const {
  if (parts_) {
    return add_rows(sums, samples.size(), channels.size(),
                    parts_ + batch * channels_ + channels.begin);
  }
  for (int64_t n = 0; is_wanted() && n < samples.size(); ++n) {
    store_channels(of_sample(to_, samples.begin + n), channels, sums + n * channels.size());
  }
}

void ParameterGradient::finish() const {
  if (!parts_) return;
  add_rows(parts_, batches_, channels_, parts_);
  store_channels(to_, {0, channels_}, parts_);
}

template <class A>
void Table<A>::set(int index, Range channels, const A* values) const {
  using S = Simd<A>;
  A* const start = data_ + index * pitch_;
  A* to = start + channels.begin * repeat_;
  Block<A> copies;
  A* const clean = repeat_ == 1 ? to : copies;
  for (int64_t c = 0; c < channels.size(); ++c) {  // pack() needs NaNs without a payload.
    clean[c] = values[c] == values[c] ? values[c] : std::numeric_limits<A>::quiet_NaN();
  }
  if (repeat_ > 1) {
    values = copies;
    // Whole vectors, each overwriting the last one's excess, while they stay within the block.
    A* const end = start + channels.end * repeat_;
    for (; to + round_up(repeat_, kMaxLanes) <= end; to += repeat_, ++values) {
      for (int64_t lane = 0; lane < repeat_; lane += S::kLanes) {
        S::store(to + lane, S::broadcast(*values));
      }
    }
    for (; to < end; to += repeat_, ++values) std::fill_n(to, repeat_, *values);
  }
  if (partition_->planar || by_band() || channels.begin != 0) return;
  const int64_t width = partition_->shape.channels * repeat_;
  for (int64_t column = width; column < partition_->period + 2 * kMaxLanes; ++column) {
    start[column] = start[column - width];
  }
}

template class Table<float>;
template class Table<double>;

void PartialSums::add_chunks(Range channels, double* __restrict firsts,
                             double* __restrict seconds) const {
  const int64_t count = channels.size();
  std::copy_n(first(0) + channels.begin, count, firsts);
  std::copy_n(second(0) + channels.begin, count, seconds);
  for (int64_t chunk = 1; chunk < chunks_; ++chunk) {
    const double *a = first(chunk) + channels.begin, *b = second(chunk) + channels.begin;
    for (int64_t c = 0; c < count; ++c) {
      firsts[c] += a[c];
      seconds[c] += b[c];
    }
  }
}

}  // namespace dnnl_norm::cpu
