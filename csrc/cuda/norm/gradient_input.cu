// The gradient input phase.
#include "common/mask.h"
#include "cuda/norm/gradient.cuh"
#include "cuda/phases.cuh"

namespace dnnl_norm::gpu {
namespace {

template <class A>
struct Coefficients {
  Mapping<A> mapping;
  Correction<A> correction;
  bool deferred;
};

// If any of the thread's channels has such a term, it goes over its own packs again.
template <class Walk, class T = typename Walk::Element>
DN_DEVICE void add_deferred_terms(const Plan& plan, const NormBackward& args) {
  using A = Compute<T>;
  const T* const x = static_cast<const T*>(args.input);
  T* const dx = static_cast<T*>(args.grad_input);
  Walk walk(plan);
  const typename Walk::template Lanes<Coefficients<A>> lanes(walk,
                                                             shared_memory<Coefficients<A>>());
  bool any = false;
#pragma unroll
  for (int lane = 0; lane < kLanes<T>; ++lane) {  // In the block's own channels, or the following.
    any |= lanes.at({0, 0, ~0u}, lane).deferred | lanes.at({0, 0, 0}, lane).deferred;
  }
  if (!any) return;
#pragma unroll 1
  for (int pass = 0; pass < walk.passes; ++pass) {
    const Spot spot = walk.next();
#pragma unroll 1
    for (int64_t i = spot.index; i < spot.index + spot.size; ++i) {
      const int64_t index = plan.shape.cell_of(i);
      const double mean_g_xhat = args.grad_mean(plan.shape.cells() + index);
      const Channel c(args, index);
      const double weight = args.weight_of_means(c.weight);
      if (!defers_term<A>(c.invstd, weight, mean_g_xhat) || !element_counts(args.mask_bits, i))
        continue;
      const double term = deferred_term(to_compute(x[i]), c.mean, c.invstd, weight, mean_g_xhat);
      dx[i] = from_compute<T>(static_cast<A>(to_compute(dx[i]) + term));
    }
  }
}

// Without `args.grad_means`, the statistics are constants.
template <class Walk, From kFrom, class T = typename Walk::Element>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T, kFrom != From::kBits>)
    input_kernel(const Plan plan, const NormBackward args, const Compute<T> slope) {
  using A = Compute<T>;
  Walk walk(plan);
  const bool reordered = kFrom != From::kArgument && is_reordered(plan, args);
  const auto lanes = per_lane(walk, shared_memory<Coefficients<A>>(), [&](int64_t index) {
    const double mean_g = args.grad_means ? args.grad_mean(index) : 0;
    const double mean_g_xhat = args.grad_means ? args.grad_mean(plan.shape.cells() + index) : 0;
    const Channel c(args, index);
    const double weight = args.weight_of_means(c.weight);
    return Coefficients<A>{c.mapping<A>(),
                           make_correction<A>(c.mean, c.invstd, weight, mean_g, mean_g_xhat),
                           defers_term<A>(c.invstd, weight, mean_g_xhat)};
  });

  for (int pass = 0; pass < walk.passes; pass += kGradientPacks) {
    const GradientBatch<Walk, kFrom> batch(walk, args, reordered);
#pragma unroll
    for (int i = 0; i < kGradientPacks; ++i) {
      const Spot& spot = batch.spots[i];
      A g[kLanes<T>];
      batch.gradient(
          i, slope, [&](int lane) { return lanes.at(spot, lane).mapping; }, [](int, A) {}, g);
      batch.keep(i, g);
      if (args.grad_residual) batch.store(args.grad_residual, i, Pack<T>(g));
      if (!args.grad_input) continue;
      if (args.grad_means) {
#pragma unroll
        for (int lane = 0; lane < kLanes<T>; ++lane) {
          const Coefficients<A> c = lanes.at(spot, lane);
          const A centered = batch.x(i, lane) - c.mapping.center;
          const A correction = fused(centered, c.correction.centered_scale, c.correction.offset);
          g[lane] = fused(g[lane], c.mapping.scale, correction);
        }
      } else {
#pragma unroll
        for (int lane = 0; lane < kLanes<T>; ++lane) g[lane] *= lanes.at(spot, lane).mapping.scale;
      }
      batch.keep(i, g);
      batch.store(args.grad_input, i, Pack<T>(g));
    }
  }
  add_deferred_terms<Walk>(plan, args);
}

template <class T, From kFrom>
void launch_input(const Device& device, const NormBackward& args) {
  using A = Compute<T>;
  const auto launch = [&](Plan plan, auto tag) {
    using Walk = typename decltype(tag)::type;
    const auto kernel = input_kernel<Walk, kFrom>;
    const Grid grid = fill_gpu(device, plan, kernel, Walk::entries(plan) * sizeof(Coefficients<A>));
    device.launch("norm's backward", kernel, grid, plan, args, static_cast<A>(args.slope));
  };
  const bool aligned = pack_aligned<T>(args.input, args.grad_output, args.residual, args.grad_input,
                                       args.grad_residual);
  visit_plan<T, Purpose::kWrite>(args.shape, aligned, launch);
}

}  // namespace

void gradient_input(const Device& device, const NormBackward& call) {
  NormBackward args = call;
  if (args.frozen || !args.grad_input) {
    args.grad_means = nullptr;
    if (!needs_argument(args.activation)) args.input = nullptr;  // Saves reading it.
  }
  visit_gradient(args, [&](auto x, auto from) {
    launch_input<decltype(x), decltype(from)::value>(device, args);
  });
}

}  // namespace dnnl_norm::gpu
