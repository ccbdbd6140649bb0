// Masked BatchNorm's stats and apply phases.
#include "common/masked.h"
#include "cuda/batch_norm/moments.cuh"
#include "cuda/masked/walk.cuh"
#include "cuda/phases.cuh"

namespace dnnl_norm::gpu::masked {
namespace {

// Welford's update, on distances from the first value that counts.
template <class T, class A = Compute<T>>
__global__ void __launch_bounds__(kThreads)
    masked_stats_kernel(const Tiling tiling, const BatchNormForward args, Moments<A>* partials) {
  Walk walk(tiling);
  A count = 0, pivot = 0, offset = 0, m2 = 0;
  for (int pass = 0; pass < tiling.passes; pass += kCount) {
    const Spots spots = walk.next();
    A x[kCount];
    spots.load<T>(args.input, x);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (!spots.counts[i]) continue;
      if (count == 0) pivot = x[i];
      const A distance = x[i] - pivot, delta = distance - offset;
      offset += quick_divide(delta, ++count);
      m2 = fused(delta, distance - offset, m2);
    }
  }
  walk.submit(Moments<A>{count, double{pivot} + offset, m2}, partials);
}

struct SaveMaskedStats {
  double *stats, *count;
  int64_t channels;

  template <class A>
  DN_DEVICE void operator()(int64_t channel, const Moments<A>& moments) const {
    stats[channel] = moments.mean;
    stats[channels + channel] = average(moments.m2, moments.count);
    if (count && channel == 0) *count = moments.count;
  }
};

template <class T, class A = Compute<T>>
__global__ void __launch_bounds__(kThreads)
    masked_apply_kernel(const Tiling tiling, const BatchNormForward args) {
  Walk walk(tiling);
  const Affine<A> affine = Channel(args, walk.channel).affine<A>();
  const A slope = static_cast<A>(args.slope);
  for (int pass = 0; pass < tiling.passes; pass += kCount) {
    const Spots spots = walk.next();
    A x[kCount], z[kCount];
    spots.load<T>(args.input, x);
    find_arguments<T>(spots, x, args.residual, affine, z);
    Activations::visit(args.activation, [&](auto act) {
#pragma unroll
      for (A& each : z) each = decltype(act)::template value<ScalarMath<A>>(each, slope);
    });
    spots.store<T>(args.output, z);
  }
}

}  // namespace

void compute_stats(const Device& device, const BatchNormForward& args) {
  visit_float_type(args.dtype, [&](auto element) {
    const auto kernel = masked_stats_kernel<decltype(element)>;
    reduce(device, "masked BatchNorm statistics", kernel, args,
           SaveMaskedStats{args.stats, args.count, args.shape.channels});
  });
}

void apply(const Device& device, const BatchNormForward& args) {
  if (!args.output) return;
  const Tiling tiling(args);
  visit_float_type(args.dtype, [&](auto element) {
    const auto kernel = masked_apply_kernel<decltype(element)>;
    device.launch("masked BatchNorm forward", kernel, tiling.grid(), tiling, args);
  });
}

}  // namespace dnnl_norm::gpu::masked
