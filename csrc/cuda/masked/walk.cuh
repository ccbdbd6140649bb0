// How the masked kernels' blocks divide a tensor, and merge their sums.
//
// A thread keeps to one channel, and moves single elements. A warp covers `run` neighbouring
// positions of each of `width` neighbouring channels, which in any layout lie close together. A
// block covers `depth` positions in one pass, and the passes are split among blocks.
#pragma once

#include "cuda/batch_norm/channel.cuh"
#include "cuda/batch_norm/reduce.cuh"

namespace dnnl_norm::gpu::masked {

// How many elements of each tensor a thread loads before it uses any.
inline constexpr int kCount = 4;

struct Tiling {
  Shape shape;
  const uint8_t* mask;
  int run = 1, width = 1, depth, passes;
  int64_t groups, splits;
  int64_t jump, shift;  // A pass moves this far through the tensor, and through a plane.

  explicit Tiling(const BatchNormProblem& problem) : shape(problem.shape), mask(problem.mask) {
    // The most passes bound the rounding error of a thread's sums, which are kept in float.
    constexpr int64_t kEnoughBlocks = 2048, kFewestPasses = 16, kMostPasses = 128;
    while (2 * run <= std::min<int64_t>(shape.inner, kWarp)) run *= 2;
    while (run * width < kWarp && width < shape.channels) width *= 2;
    depth = kThreads / width;
    groups = ceil_div(shape.channels, width);
    const int64_t all = ceil_div(shape.per_channel(), depth);
    const int64_t each = std::clamp(all * groups / kEnoughBlocks, kFewestPasses, kMostPasses);
    passes = static_cast<int>(round_up(std::min(all, each), kCount));
    splits = ceil_div(all, passes);
    shift = depth % shape.inner;
    jump = depth / shape.inner * shape.channels * shape.inner + shift;
  }

  Grid grid(size_t shared_bytes = 0) const { return {groups * splits, kThreads, shared_bytes}; }
};

// A thread's next few elements.
struct Spots {
  int64_t index[kCount];
  bool exists[kCount], counts[kCount];

  // Zero where an element does not count, or `data` is null.
  template <class T>
  DN_DEVICE void load(const void* data, Compute<T> (&values)[kCount]) const {
    T raw[kCount] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (data && counts[i]) raw[i] = static_cast<const T*>(data)[index[i]];
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = to_compute(raw[i]);
  }

  // Likewise writes zero where an element does not count.
  template <class T>
  DN_DEVICE void store(void* data, const Compute<T> (&values)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (data && exists[i])
        static_cast<T*>(data)[index[i]] = from_compute<T>(counts[i] ? values[i] : 0);
    }
  }
};

class Walk {
 public:
  int64_t channel;  // Always a real one. A thread that has none of its own meets no elements.

  DN_DEVICE explicit Walk(const Tiling& tiling) : tiling_(tiling) {
    const Shape& shape = tiling.shape;
    const int thread = threadIdx.x, groups = static_cast<int>(tiling.groups);
    lane_ = thread / tiling.run % tiling.width;
    slot_ = thread / (tiling.run * tiling.width) * tiling.run + thread % tiling.run;
    split_ = blockIdx.x / groups;
    channel = int64_t{blockIdx.x % groups} * tiling.width + lane_;
    idle_ = channel >= shape.channels;
    if (idle_) channel = 0;
    position_ = int64_t{split_} * tiling.passes * tiling.depth + slot_;
    offset_ = position_ % shape.inner;
    index_ = (position_ - offset_) * shape.channels + channel * shape.inner + offset_;
  }

  DN_DEVICE Spots next() {
    const Shape& shape = tiling_.shape;
    Spots spots;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      spots.index[i] = index_;
      spots.exists[i] = !idle_ && position_ < shape.per_channel();
      spots.counts[i] = spots.exists[i] && tiling_.mask[position_];
      position_ += tiling_.depth, index_ += tiling_.jump, offset_ += tiling_.shift;
      if (offset_ >= shape.inner)
        offset_ -= shape.inner, index_ += (shape.channels - 1) * shape.inner;
    }
    return spots;
  }

  // Adds up the totals of each channel's threads, into a row of `partials` for each split.
  template <class Total>
  DN_DEVICE void submit(Total total, Total* partials) const {
    Total* const own = shared_memory<Total>() + lane_ * tiling_.depth + slot_;
    *own = total;
#pragma unroll 1
    for (int distance = tiling_.depth / 2; distance > 0; distance /= 2) {
      __syncthreads();
      if (slot_ < distance) total.add(own[distance]), *own = total;
    }
    if (slot_ == 0 && !idle_) partials[split_ * tiling_.shape.channels + channel] = total;
  }

 private:
  const Tiling& tiling_;
  int lane_, slot_, split_;
  bool idle_;
  int64_t position_, offset_, index_;
};

// Launches kernel(tiling, args, partials), then calls finish(channel, total) for each channel.
template <class Args, class Total, class Finish>
void reduce(const Device& device, const char* what, void (*kernel)(Tiling, Args, Total*),
            const Args& args, const Finish& finish) {
  const Tiling tiling(args);
  const Shape shape{tiling.splits, args.shape.channels, 1};
  Total* const partials = device.allocate<Total>(shape.numel());
  device.launch(what, kernel, tiling.grid(kThreads * sizeof(Total)), tiling, args, partials);
  merge_partials(device, partials, shape, finish);
}

// The activation's argument. Backward gets forward's bits, and so finds the same gates open.
template <class T, class A>
DN_DEVICE void find_arguments(const Spots& spots, const A (&x)[kCount], const void* residual,
                              const Affine<A>& affine, A (&z)[kCount]) {
  spots.load<T>(residual, z);
#pragma unroll
  for (int i = 0; i < kCount; ++i) z[i] += normalize(x[i], affine);
}

}  // namespace dnnl_norm::gpu::masked
