// The gradient sums phase.
#include "cuda/norm/gradient.cuh"
#include "cuda/norm/reduce.cuh"
#include "cuda/phases.cuh"

namespace dnnl_norm::gpu {
namespace {

// A power of two near the inverse standard deviation. Deviations in this unit keep their digits,
// and their products with the gradient are of the gradient's own size.
template <class A>
DN_DEVICE A deviation_unit(double variance, double eps) {
  const int exponent = static_cast<int>(bit_cast<uint64_t>(variance + eps) >> 52 & 0x7ff) - 1023;
  constexpr int kMost = sizeof(A) == 4 ? 126 : 1022;
  const int power = max(-kMost, min(-exponent / 2, kMost));
  return static_cast<A>(bit_cast<double>(static_cast<uint64_t>(power + 1023) << 52));
}

template <class A>
struct Centering {
  Mapping<A> mapping;  // Bits need only the center.
  A unit;
};

// Of g, and of g * (x - center) * unit.
template <class A>
struct alignas(2 * sizeof(A)) Sums {
  using Scalar = A;
  A plain, centered;

  DN_DEVICE void add(const Sums& other) { plain += other.plain, centered += other.centered; }
  DN_DEVICE Sums<double> total() const { return {plain, centered}; }
};

// A general kernel also sums the terms of the slope's gradient, and counts.
template <class A>
struct alignas(16) GeneralSums : Sums<A> {
  A slope, count;

  DN_DEVICE void add(const GeneralSums& other) {
    Sums<A>::add(other), slope += other.slope, count += other.count;
  }
  DN_DEVICE GeneralSums<double> total() const { return {Sums<A>::total(), slope, count}; }
};

template <class A>
struct SaveSums {
  ChannelVector mean, variance, grad_weight, grad_bias, grad_slopes, shared_grad_weight,
      shared_grad_bias;
  double* grad_means;
  double eps;
  Shape shape;

  DN_DEVICE void operator()(int64_t channel, const Sums<double>& sums) const {
    save(channel, sums, static_cast<double>(shape.per_channel()));
  }

  DN_DEVICE void operator()(int64_t channel, const GeneralSums<double>& sums) const {
    grad_slopes.write(channel, sums.slope);
    save(channel, sums, divisor(sums.count));
  }

  DN_DEVICE void save(int64_t channel, const Sums<double>& sums, double count) const {
    const ChannelValue m(mean, channel), v(variance, channel);
    const double normalized =
        normalized_sum<A>(sums.plain, sums.centered, m.value(), inverse_std(v.value(), eps),
                          deviation_unit<A>(v.value(), eps));
    grad_bias.write(channel, sums.plain);
    grad_weight.write(channel, normalized);
    shared_grad_bias.write(channel, sums.plain);
    shared_grad_weight.write(channel, normalized);
    if (!grad_means) return;
    grad_means[channel] = sums.plain / count;
    grad_means[shape.channels + channel] = normalized / count;
  }
};

template <class A, From kFrom>
using SumsFor = std::conditional_t<kFrom == From::kGeneral, GeneralSums<A>, Sums<A>>;

template <class Walk, From kFrom, class A = Compute<typename Walk::Element>>
using SumsReduction = Reduction<Walk, SumsFor<A, kFrom>, SaveSums<A>>;

template <class Walk, From kFrom, class T = typename Walk::Element>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T, kFrom != From::kBits>)
    sums_kernel(const Plan plan, const NormBackward args, const Compute<T> slope,
                const SumsReduction<Walk, kFrom> reduction) {
  using A = Compute<T>;
  constexpr bool kGeneral = kFrom == From::kGeneral;
  Walk walk(plan);
  auto* table = reinterpret_cast<Centering<A>*>(shared_memory<char>() +
                                                SumsReduction<Walk, kFrom>::kSharedBytes);
  const bool reordered = kFrom != From::kArgument && is_reordered(plan, args);
  const auto lanes = per_lane(walk, table, [&](int64_t channel) {
    const ChannelValue mean(args.mean, channel), variance(args.variance, channel);
    const A unit = deviation_unit<A>(variance.value(), args.eps);
    if (kFrom != From::kBits) return Centering<A>{Channel(args, channel).mapping<A>(), unit};
    return Centering<A>{{{static_cast<A>(mean.value()), 0, 0}, 0}, unit};
  });

  SumsFor<A, kFrom> sums[kLanes<T>] = {};
  static_assert(kMostPassesPerBlock < 256);
  uint64_t counts = 0;  // A byte for each lane, since floats would spill registers.
  for (int pass = 0; pass < walk.passes; pass += kGradientPacks) {
    const GradientBatch<Walk, kFrom> batch(walk, args, reordered);
    A g[kGradientPacks][kLanes<T>];
    const auto find_gradient = [&](int i, const Spot& spot) {
      const auto add_to_slope = [&](int lane, A term) {
        if constexpr (kGeneral) sums[lane].slope += spot.counts(lane) ? term : 0;
      };
      batch.gradient(
          i, slope, [&](int lane) { return lanes.at(spot, lane).mapping; }, add_to_slope, g[i]);
    };
    if constexpr (!kGeneral) {  // Here, since the others have two copies of the loop below.
#pragma unroll
      for (int i = 0; i < kGradientPacks; ++i) find_gradient(i, batch.spots[i]);
    }
    batch.for_each_counted(plan, [&](int i, const Spot& spot) {
      if constexpr (kGeneral) find_gradient(i, spot);
#pragma unroll
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        if (!spot.counts(lane)) continue;
        const Centering<A> c = lanes.at(spot, lane);
        const A centered = (batch.x(i, lane) - c.mapping.center) * c.unit;
        sums[lane].plain += g[i][lane];
        sums[lane].centered = fused(g[i][lane], centered, sums[lane].centered);
        counts += uint64_t{1} << 8 * lane;
      }
    });
  }

  if constexpr (kGeneral) {
#pragma unroll
    for (int lane = 0; lane < kLanes<T>; ++lane)
      sums[lane].count = static_cast<uint8_t>(counts >> 8 * lane);
  }
  if constexpr (Walk::kPlanes) {
#pragma unroll
    for (int lane = 1; lane < kLanes<T>; ++lane) sums[0].add(sums[lane]);
    reduction.submit(walk, sums[0]);
  } else {
    reduction.submit(walk, sums);
  }
}

template <class T, From kFrom>
void launch_sums(const Device& device, const NormBackward& args, double* grad_means) {
  using A = Compute<T>;
  const SaveSums<A> save{args.mean,
                         args.variance,
                         args.grad_weight,
                         args.grad_bias,
                         args.grad_slopes,
                         args.shared_grad_weight,
                         args.shared_grad_bias,
                         grad_means,
                         args.eps,
                         args.shape};
  const auto launch = [&](Plan plan, auto tag) {
    using Walk = typename decltype(tag)::type;
    const auto kernel = sums_kernel<Walk, kFrom>;
    const size_t shared =
        SumsReduction<Walk, kFrom>::kSharedBytes + Walk::entries(plan) * sizeof(Centering<A>);
    const Grid grid = fill_gpu(device, plan, kernel, shared);
    const SumsReduction<Walk, kFrom> reduction(device, plan, save);
    device.launch("norm's gradient sums", kernel, grid, plan, args, static_cast<A>(args.slope),
                  reduction);
    reduction.merge(device, plan);
  };
  const bool aligned = pack_aligned<T>(args.input, args.grad_output, args.residual);
  visit_plan<T, Purpose::kReduce>(args.shape, aligned, launch);
}

}  // namespace

void gradient_sums(const Device& device, const NormBackward& args, double* grad_means) {
  visit_gradient(args, [&](auto x, auto from) {
    launch_sums<decltype(x), decltype(from)::value>(device, args, grad_means);
  });
}

}  // namespace dnnl_norm::gpu
