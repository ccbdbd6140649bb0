// SyncBatchNorm's merge, in one launch with a thread for each channel.
#include "cuda/batch_norm/channel.cuh"
#include "cuda/phases.cuh"

namespace dnnl_norm::gpu {
namespace {

__global__ void merge_ranks_kernel(const Merge args) {
  const int64_t channel = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (channel >= args.channels) return;
  const MergedChannel merged = args.merge_channel(channel);
  if (!args.running_mean.data || !merged.updates_running()) return;
  const auto update = [&](const ChannelVector& running, double batch) {
    write_channel(running, channel,
                  moving_average(ChannelValue(running, channel).value(), batch, args.momentum));
  };
  update(args.running_mean, merged.mean);
  update(args.running_variance, unbiased(merged.variance, merged.count));
}

}  // namespace

void merge(Context& context, const Merge& args) {
  Device(context).launch("merge of statistics", merge_ranks_kernel,
                         {ceil_div(args.channels, kThreads), kThreads}, args);
}

}  // namespace dnnl_norm::gpu
