// The stats phase.
#include "common/mask.h"
#include "cuda/norm/channel.cuh"
#include "cuda/norm/reduce.cuh"
#include "cuda/phases.cuh"

namespace dnnl_norm::gpu {
namespace {

// The form that merges blocks. `m2` is the sum of squared distances from the mean.
template <class A>
struct Moments {
  using Scalar = double;
  double count, mean, m2;

  DN_DEVICE void add(const Moments& other) {
    const double sum = count + other.count, delta = other.mean - mean;
    // The share scales only a difference of means, so A's precision is enough for it.
    const double share = quick_divide(static_cast<A>(other.count), static_cast<A>(sum));
    const Moments both{sum, fused(delta, share, mean),
                       fused(delta * share, delta * count, m2 + other.m2)};
    if (other.count != 0) *this = count == 0 ? other : both;
  }
};

// The moments of a part of one block, in A. The mean is pivot + offset.
template <class A>
struct alignas(16) Summary {
  using Scalar = A;
  // `m2` is kept in this unit, so that a block's overflows no sooner than one thread's.
  static constexpr A kUnit = kThreads;
  A count, pivot, offset, m2;

  static DN_DEVICE Summary of_thread(A count, A pivot, A offset, A m2) {
    return {count, pivot, offset, m2 * (1 / kUnit)};
  }

  // Both parts are measured from this one's pivot, which then moves to their mean. So rounding goes
  // with the distance between the parts, however large their means are.
  DN_DEVICE void add(const Summary& other) {
    const A sum = count + other.count, share = quick_divide(other.count, sum);
    const A delta = (other.pivot - pivot) + (other.offset - offset);
    const A moved = fused(delta, share, offset), center = pivot + moved;
    const Summary both{sum, center, moved - (center - pivot),
                       fused(delta * share, delta * (count * (1 / kUnit)), m2 + other.m2)};
    if (other.count != 0) *this = count == 0 ? other : both;
  }

  DN_DEVICE Moments<A> total() const { return {count, double{pivot} + offset, double{m2} * kUnit}; }
};

// For lanes of different channels. Welford's update, on distances from the first value seen. The
// pivot keeps a large mean from costing accuracy, and the moving mean does the same for a pivot
// that is an outlier.
template <class T, bool kMasked>
class ColumnMoments {
  using A = Compute<T>;

 public:
  template <class Packs>
  DN_DEVICE void add(const Plan& plan, const Packs& batch, const typename Packs::Source& x) {
    if (!kMasked && rows_ == 0) {
#pragma unroll
      for (int lane = 0; lane < kLanes<T>; ++lane) lanes_[lane].pivot = x.packs[0][lane];
    }
    batch.for_each_counted(plan, [&](int i, const Spot& spot) {
      A share = quick_divide(A{1}, ++rows_);
      last_size_ = spot.size;
#pragma unroll
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        if (!spot.counts(lane)) continue;
        Summary<A>& s = lanes_[lane];
        if constexpr (kMasked) {  // Each lane keeps its own count.
          if (s.count == 0) s.pivot = x.packs[i][lane];
          share = quick_divide(A{1}, ++s.count);
        }
        const A distance = x.packs[i][lane] - s.pivot, delta = distance - s.offset;
        s.offset = fused(delta, share, s.offset);
        s.m2 = fused(delta, distance - s.offset, s.m2);
      }
    });
  }

  DN_DEVICE const auto& finish() {
#pragma unroll
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      Summary<A>& s = lanes_[lane];
      const A count = kMasked ? s.count : lane < last_size_ || rows_ == 0 ? rows_ : rows_ - 1;
      s = Summary<A>::of_thread(count, s.pivot, s.offset, s.m2);
    }
    return lanes_;
  }

 private:
  Summary<A> lanes_[kLanes<T>] = {};
  A rows_ = 0;
  int last_size_ = 0;  // Only a column's last pack can be cut.
};

// For lanes of one channel. Plain sums around a center, which moves to the mean after each batch.
template <class T>
class PlaneMoments {
  using A = Compute<T>;

 public:
  template <class Packs>
  DN_DEVICE void add(const Plan& plan, const Packs& batch, const typename Packs::Source& x) {
    if (count_ == 0) center_ = first_center(plan, batch, x);
    A sum = 0, squares = 0;
    batch.for_each_counted(plan, [&](int i, const Spot& spot) {
      count_ += __popc(spot.lanes);
#pragma unroll
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        if (!spot.counts(lane)) continue;
        const A distance = x.packs[i][lane] - center_;
        sum += distance;
        squares = fused(distance, distance, squares);
      }
    });
    if (count_ == 0) return;
    const A count = static_cast<A>(count_), old_sum = sum_ + sum, old_center = center_;
    center_ += quick_divide(old_sum, count);
    const A moved = center_ - old_center;
    sum_ = fused(-count, moved, old_sum);
    squares_ += fused(-moved, old_sum + sum_, squares);
  }

  DN_DEVICE Summary<A> finish() const {
    const A count = static_cast<A>(count_), offset = quick_divide(sum_, count);
    return count_ ? Summary<A>::of_thread(count, center_, offset, fused(-offset, sum_, squares_))
                  : Summary<A>{};
  }

 private:
  // The batch's mean. One value alone could be an outlier, and sums around that would cancel.
  template <class Packs>
  static DN_DEVICE A first_center(const Plan& plan, const Packs& batch,
                                  const typename Packs::Source& x) {
    A pivot = 0, sum = 0;
    int count = 0;
    batch.for_each_counted(plan, [&](int i, const Spot& spot) {
      if (count == 0) {
#pragma unroll
        for (int lane = 0; lane < kLanes<T>; ++lane) {
          if (spot.counts(lane)) pivot = x.packs[i][lane];
        }
      }
      count += __popc(spot.lanes);
#pragma unroll
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        if (spot.counts(lane)) sum += x.packs[i][lane] - pivot;
      }
    });
    return pivot + quick_divide(sum, static_cast<A>(count));
  }

  int count_ = 0;
  A center_ = 0, sum_ = 0, squares_ = 0;
};

struct SaveStats {
  double *stats, *count;
  ChannelVector running_mean, running_variance;
  double momentum;
  Counter counter;  // The apply phase advances it, once every channel has read it.
  Shape shape;
  ChannelVector input;  // Its elements, as one long vector.
  const uint8_t* mask_bits;

  // Where squares have overflowed in float, one thread sums them again in double.
  DN_DEVICE double sum_squares_slowly(int64_t cell, double mean) const {
    const int64_t period = shape.channels * shape.inner;
    const int64_t first =
        cell / shape.channels * shape.per_sample() + cell % shape.channels * shape.inner;
    double sum = 0;
#pragma unroll 1
    for (int64_t n = 0; n < shape.per_channel(); ++n) {
      const int64_t i = first + n / shape.inner * period + n % shape.inner;
      const double distance = input.read(i) - mean;
      if (element_counts(mask_bits, i)) sum += distance * distance;
    }
    return sum;
  }

  template <class A>
  DN_DEVICE void operator()(int64_t channel, const Moments<A>& moments) const {
    const ChannelValue old_mean(running_mean, channel), old_variance(running_variance, channel);
    const bool overflowed =
        sizeof(A) == 4 && !(moments.m2 < HUGE_VAL) && fabs(moments.mean) < HUGE_VAL;
    const double m2 = overflowed ? sum_squares_slowly(channel, moments.mean) : moments.m2;
    const double variance = moments.count ? m2 / moments.count : 0;
    stats[channel] = moments.mean;
    stats[shape.cells() + channel] = variance;
    if (count && channel == 0) *count = moments.count;
    if (!running_mean.data || !updates_running(moments.count)) return;
    const double sample = unbiased(variance, moments.count);
    const double weight = counter.momentum(momentum);
    running_mean.write(channel, moving_average(old_mean.value(), moments.mean, weight));
    running_variance.write(channel, moving_average(old_variance.value(), sample, weight));
  }
};

template <class Walk>
using StatsReduction = Reduction<Walk, Summary<Compute<typename Walk::Element>>, SaveStats>;

template <class Walk, bool kMasked, class T = typename Walk::Element>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T, kMasked>)
    stats_kernel(const Plan plan, const void* input, const uint8_t* mask_bits,
                 const StatsReduction<Walk> reduction) {
  using Packs = Batch<Walk, kPassesPerStep, kMasked>;
  Walk walk(plan);
  std::conditional_t<Walk::kPlanes, PlaneMoments<T>, ColumnMoments<T, kMasked>> moments;
  for (int pass = 0; pass < walk.passes; pass += kPassesPerStep) {
    const Packs batch(walk, mask_bits);
    typename Packs::Source x{input};
    batch.load(x);
    moments.add(plan, batch, x);
  }
  reduction.submit(walk, moments.finish());
}

template <class T>
void launch_stats(const Device& device, const NormForward& args) {
  const SaveStats save{args.stats,        args.count,
                       args.running_mean, args.running_variance,
                       args.momentum,     args.counter,
                       args.shape,        {const_cast<void*>(args.input), 1, args.dtype},
                       args.mask_bits};
  const auto launch = [&](Plan plan, auto tag) {
    using Walk = typename decltype(tag)::type;
    const auto kernel = args.mask ? stats_kernel<Walk, true> : stats_kernel<Walk, false>;
    const Grid grid = fill_gpu(device, plan, kernel, StatsReduction<Walk>::kSharedBytes);
    const StatsReduction<Walk> reduction(device, plan, save);
    device.launch("norm's statistics", kernel, grid, plan, args.input, args.mask_bits, reduction);
    reduction.merge(device, plan);
  };
  visit_plan<T, Purpose::kReduce>(args.shape, pack_aligned<T>(args.input), launch);
}

}  // namespace

void compute_stats(const Device& device, const NormForward& args) {
  visit_float_type(args.dtype, [&](auto x) { launch_stats<decltype(x)>(device, args); });
}

}  // namespace dnnl_norm::gpu
