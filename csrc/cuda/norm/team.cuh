// Gives each of a norm's groups a team of neighbouring threads, from one up to a whole block.
#pragma once

#include "cuda/device.cuh"

namespace dnnl_norm::gpu {

struct Teams {
  int64_t groups;
  int size = 1;  // A power of two.

  // The smallest teams that have `threads_wanted` threads, or else whole blocks.
  Teams(int64_t groups, int64_t threads_wanted) : groups(groups) {
    while (size < threads_wanted && size < kThreads) size *= 2;
  }

  DN_INLINE int64_t blocks() const { return ceil_div(groups * size, kThreads); }
  Grid grid() const { return {blocks(), kThreads, 2 * kThreads * sizeof(double)}; }
};

// One thread's view of its team. It has the methods of OneThread, in common/pooling.h.
class Team {
 public:
  int64_t group;

  // Teams beyond the last group have no work, but still have to reach the block's barriers.
  DN_DEVICE explicit Team(const Teams& teams) : size_(teams.size), rank_(threadIdx.x % size_) {
    group = int64_t{blockIdx.x} * (kThreads / size_) + threadIdx.x / size_;
    has_work_ = group < teams.groups;
    if (!has_work_) group = teams.groups - 1;
  }

  DN_DEVICE bool leads() const { return has_work_ && rank_ == 0; }

  template <class Index, class Visit>
  DN_DEVICE void for_each(Index count, Visit visit) const {
    if (!has_work_) return;
#pragma unroll 1
    for (Index n = rank_; n < count; n += size_) visit(n);
  }

  // The whole block must call this.
  DN_DEVICE double sum(double value) {
    if (size_ == 1) return value;
    const int in_warp = min(size_, kWarp);
#pragma unroll 1
    for (int distance = in_warp / 2; distance > 0; distance /= 2) {
      value += __shfl_down_sync(kWholeWarp, value, distance);
    }
    // Calls take turns with two arrays, so a quick warp cannot overwrite what a slow one still
    // reads.
    double* const parts = shared_memory<double>() + (turn_ ^= 1) * kThreads + (threadIdx.x - rank_);
    if (rank_ % kWarp == 0) parts[rank_ / kWarp] = value;
    __syncthreads();
    double total = parts[0];
#pragma unroll 1
    for (int warp = 1; warp < size_ / kWarp; ++warp) total += parts[warp];
    return total;
  }

 private:
  int size_, rank_, turn_ = 0;
  bool has_work_;
};

}  // namespace dnnl_norm::gpu
