// Merges what threads have summed into a total per channel, in an order that the plan fixes.
//
// An `Item` is what a thread keeps, in the compute type, and a block merges its items in that type:
// most GPUs are 64 times slower in double. A `Total`, which item.total() gives, is in double, and
// merges blocks. Both are structs of their `Scalar` that start empty and have add(other). `Finish`
// is called once per channel, as finish(channel, total).
#pragma once

#include "cuda/norm/walk.cuh"

namespace dnnl_norm::gpu {

template <class Sum>
DN_DEVICE Sum shuffle_down(const Sum& sum, int distance) {
  using Scalar = typename Sum::Scalar;
  struct Fields {
    Scalar values[sizeof(Sum) / sizeof(Scalar)];
  };
  auto fields = bit_cast<Fields>(sum);
#pragma unroll
  for (Scalar& value : fields.values) value = __shfl_down_sync(kWholeWarp, value, distance);
  return bit_cast<Sum>(fields);
}

// The sum of a block's items or totals, in thread 0. `staged` has room for one per warp.
template <class Sum>
DN_DEVICE Sum block_sum(Sum sum, Sum* staged) {
#pragma unroll 1
  for (int distance = kWarp / 2; distance > 0; distance /= 2) sum.add(shuffle_down(sum, distance));
  if (threadIdx.x % kWarp == 0) staged[threadIdx.x / kWarp] = sum;
  __syncthreads();
  if (threadIdx.x == 0) {
#pragma unroll 1
    for (unsigned warp = 1; warp < blockDim.x / kWarp; ++warp) sum.add(staged[warp]);
  }
  return sum;
}

// A block per channel of each sample. The partial totals form a tensor of this shape.
template <class Total, class Finish>
__global__ void __launch_bounds__(kThreads)
    merge_kernel(const Total* partials, const Shape shape, const Finish finish) {
  const auto count = static_cast<unsigned>(shape.per_channel());
  const auto inner = static_cast<unsigned>(shape.inner);
  const auto channels = static_cast<unsigned>(shape.channels), channel = blockIdx.x % channels;
  partials += blockIdx.x / channels * shape.per_sample();
  Total total{};
#pragma unroll 4
  for (unsigned i = threadIdx.x; i < count; i += blockDim.x) {
    total.add(partials[(i / inner * shape.channels + channel) * inner + i % inner]);
  }
  total = block_sum(total, shared_memory<Total>());
  if (threadIdx.x == 0) finish(blockIdx.x, total);
}

template <class Total, class Finish>
void merge_partials(const Device& device, const Total* partials, const Shape& shape,
                    const Finish& finish) {
  const int threads = threads_for(ceil_div(shape.per_channel(), 2));
  device.launch("norm's merge", merge_kernel<Total, Finish>,
                {shape.cells(), threads, threads / kWarp * sizeof(Total)}, partials, shape, finish);
}

// Where a reducing kernel's blocks hand in their results.
template <class Walk, class Item, class Finish>
class Reduction {
  using Total = decltype(Item{}.total());
  static constexpr int kItems = kLanes<typename Walk::Element>;
  static constexpr int kPitch = kThreads + 1;  // Spreads a thread's lanes over the banks.

 public:
  // How much shared memory `submit` uses, from its start.
  static constexpr size_t kSharedBytes =
      sizeof(Item) * (Walk::kPlanes ? kThreads / kWarp : kThreads + kItems * kPitch);

  Reduction(const Device& device, const Plan& plan, const Finish& finish) : finish_(finish) {
    if (Walk::kPlanes && plan.splits == 1) return;  // Each block can finish its own channel.
    partials_ = device.allocate<Total>(partial_shape(plan).numel());
  }

  // To be called after the reducing kernel's launch.
  void merge(const Device& device, const Plan& plan) const {
    if (partials_) merge_partials(device, partials_, partial_shape(plan), finish_);
  }

  // For planes: the thread's one item.
  DN_DEVICE void submit(const Walk& walk, Item item) const {
    item = block_sum(item, shared_memory<Item>());
    if (threadIdx.x != 0) return;
    const Total total = item.total();
    if (partials_) {
      partials_[blockIdx.x] = total;
    } else {
      finish_(walk.track, total);
    }
  }

  // For columns: an item per lane. Several threads share each entry's rows, then one adds theirs.
  DN_DEVICE void submit(const Walk& walk, const Item (&items)[kItems]) const {
    const Plan& plan = walk.plan;
    Item* slices = shared_memory<Item>();
    Item* staged = slices + kThreads;
#pragma unroll
    for (int lane = 0; lane < kItems; ++lane) staged[lane * kPitch + threadIdx.x] = items[lane];
    __syncthreads();

    const int entries = Walk::entries(plan), sharers = kThreads / entries;
    const int entry = threadIdx.x % entries, slice = threadIdx.x / entries;
    const Item* column = staged + entry % kItems * kPitch + entry / kItems;
    Item sum{};
    if (slice < sharers) {
#pragma unroll 2
      for (int row = slice; row < plan.rows; row += sharers) sum.add(column[row * plan.columns]);
    }
    slices[threadIdx.x] = sum;
    __syncthreads();

    const int64_t position = walk.strip_start() + entry;
    if (slice != 0 || position >= plan.width) return;
#pragma unroll 1
    for (int other = 1; other < sharers; ++other) sum.add(slices[other * entries + entry]);
    partials_[(walk.sample() * plan.splits + walk.split) * plan.width + position] = sum.total();
  }

 private:
  static Shape partial_shape(const Plan& plan) {
    const Shape& shape = plan.shape;
    if (Walk::kPlanes) return {plan.splits, shape.channels, 1};
    return {plan.splits * plan.width / (shape.channels * shape.inner), shape.channels, shape.inner,
            shape.samples};
  }

  Total* partials_ = nullptr;
  Finish finish_;
};

}  // namespace dnnl_norm::gpu
