#include "cpu/batch_norm/channels.h"
#include "cpu/kernels.h"

namespace dnnl_norm::cpu {

void merge(Context&, const Merge& args) {
  for_each_block({0, args.channels}, [&](Range block) {
    MergedChannel merged{};
    for (int64_t c = block.begin; c < block.end; ++c) merged = args.merge_channel(c);
    if (!args.running_mean.data || !merged.updates_running()) return;
    const double* const means = args.stats + block.begin;
    update_running(args.running_mean, block, means, 1, args.momentum);
    update_running(args.running_variance, block, means + args.channels, unbiased(1, merged.count),
                   args.momentum);
  });
}

}  // namespace dnnl_norm::cpu
