#include "cpu/kernels.h"
#include "cpu/norm/channels.h"

namespace dnnl_norm::cpu {

void merge(Context&, const Merge& args) {
  const double momentum = args.counter.momentum(args.momentum);
  MergedChannel merged{};
  for_each_block({0, args.channels}, [&](Range block) {
    for (int64_t c = block.begin; c < block.end; ++c) merged = args.merge_channel(c);
    if (!args.running_mean.data || !updates_running(merged.count)) return;
    const double* const means = args.stats + block.begin;
    update_running(args.running_mean, block, means, 1, momentum);
    update_running(args.running_variance, block, means + args.channels, unbiased(1, merged.count),
                   momentum);
  });
  if (is_counted(merged.count)) args.counter.advance();
}

}  // namespace dnnl_norm::cpu
