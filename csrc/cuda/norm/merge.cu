// SyncBatchNorm's merge, in one launch.
#include "cuda/norm/channel.cuh"
#include "cuda/phases.cuh"

namespace dnnl_norm::gpu {
namespace {

__global__ void __launch_bounds__(kThreads) merge_ranks_kernel(const Merge args) {
  const double momentum = args.counter.momentum(args.momentum);
  __syncthreads();  // Every thread that needs the counter has now read it.
  const int64_t first = int64_t{blockIdx.x} * kThreads + threadIdx.x;
#pragma unroll 1
  for (int64_t channel = first; channel < args.channels; channel += int64_t{gridDim.x} * kThreads) {
    const MergedChannel merged = args.merge_channel(channel);
    if (channel == 0 && is_counted(merged.count)) args.counter.advance();
    if (!args.running_mean.data || !updates_running(merged.count)) continue;
    const auto update = [&](const ChannelVector& running, double batch) {
      running.write(channel,
                    moving_average(ChannelValue(running, channel).value(), batch, momentum));
    };
    update(args.running_mean, merged.mean);
    update(args.running_variance, unbiased(merged.variance, merged.count));
  }
}

}  // namespace

void merge(Context& context, const Merge& args) {
  // Nothing would order one block's reading of the counter before another's writing.
  const int64_t blocks = args.counter.cumulative ? 1 : ceil_div(args.channels, kThreads);
  Device(context).launch("merge of statistics", merge_ranks_kernel, {blocks, kThreads}, args);
}

}  // namespace dnnl_norm::gpu
