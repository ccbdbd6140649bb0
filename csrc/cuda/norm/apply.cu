// The apply phase.
#include "cuda/norm/channel.cuh"
#include "cuda/norm/walk.cuh"
#include "cuda/phases.cuh"

namespace dnnl_norm::gpu {
namespace {

// Returns the workspace bits. A branch that all threads take alike costs little, and saves
// compiling a kernel per activation.
template <class T, bool kGeneral, class A, int kCount>
DN_DEVICE unsigned activate_pack(Activation activation, A (&z)[kCount], const A (&slopes)[kCount]) {
  using M = ScalarMath<A>;
  unsigned bits = 0;
  Activations::visit(activation, [&](auto act) {
    using Act = decltype(act);
    if constexpr ((sizeof(T) > 1 || Act::kTakesInt8) && (kGeneral || !Act::kLearned)) {
#pragma unroll
      for (int lane = 0; lane < kCount; ++lane) {
        if constexpr (Act::kGated) {
          if (Act::template gate<M>(z[lane])) bits |= 1u << lane;
        }
        z[lane] = Act::template value<M>(z[lane], slopes[lane]);
      }
    }
  });
  return bits;
}

// The whole warp must call this, since an octet's bits may be spread over neighbouring threads.
template <class T>
DN_DEVICE void store_bits(uint8_t* workspace, const Spot& spot, unsigned bits) {
  bits &= first_lanes(spot.size);
#pragma unroll
  for (int distance = 1; distance * kLanes<T> < kOctet; distance *= 2) {
    bits |= __shfl_down_sync(kWholeWarp, bits, distance) << distance * kLanes<T>;
  }
  if (spot.size != 0 && threadIdx.x % (kOctet / kLanes<T>) == 0) {
    workspace[static_cast<uint64_t>(spot.index) / kOctet] = static_cast<uint8_t>(bits);
  }
}

DN_DEVICE void copy_stats(const NormForward& args) {
  const int64_t channels = args.shape.channels, threads = int64_t{gridDim.x} * blockDim.x;
#pragma unroll 1
  for (int64_t c = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; c < channels; c += threads) {
    const ChannelValue mean(args.mean, c), variance(args.variance, c);
    args.stats[c] = mean.value();
    args.stats[channels + c] = variance.value();
  }
}

template <class Walk, bool kResidual, bool kGeneral, class T = typename Walk::Element>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T, kGeneral>)
    apply_kernel(const Plan plan, const NormForward args, const Compute<T> slope) {
  using A = Compute<T>;
  constexpr int kCount = kResidual ? 2 : 4;
  using Packs = Batch<Walk, kCount, kGeneral>;
  Walk walk(plan);
  const auto lanes = per_lane(walk, shared_memory<Mapping<A>>(),
                              [&](int64_t channel) { return Channel(args, channel).mapping<A>(); });

  for (int pass = 0; pass < walk.passes; pass += kCount) {
    const Packs batch(walk, args.mask_bits);
    typename Packs::Source x{args.input}, residual{kResidual ? args.residual : nullptr};
    batch.load(x, residual);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      A z[kLanes<T>], slopes[kLanes<T>];
#pragma unroll
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        const Mapping<A> mapping = lanes.at(batch.spots[i], lane);
        z[lane] = normalize(x.packs[i][lane], mapping);
        slopes[lane] = kGeneral ? mapping.slope : slope;
        if constexpr (kResidual) z[lane] += residual.packs[i][lane];
      }
      batch.keep(i, z);
      const unsigned bits = activate_pack<T, kGeneral>(args.activation, z, slopes);
      batch.store(args.output, i, Pack<T>(z));
      if (args.workspace) store_bits<T>(args.workspace, batch.spots[i], bits);
    }
  }

  if (args.workspace && blockIdx.x == 0 && threadIdx.x < kTagBytes) {
    args.workspace[ceil_div(plan.numel, 8) + threadIdx.x] =
        static_cast<uint8_t>(args.order_tag >> 8 * threadIdx.x);
  }
  if (args.stats) copy_stats(args);
  if (blockIdx.x == 0 && threadIdx.x == 0 && (!args.count || is_counted(*args.count)))
    args.counter.advance();
}

template <class T>
void launch_apply(const Device& device, const NormForward& args) {
  const auto launch = [&](Plan plan, auto tag) {
    using Walk = typename decltype(tag)::type;
    auto kernel =
        args.residual ? apply_kernel<Walk, true, false> : apply_kernel<Walk, false, false>;
    if constexpr (sizeof(T) > 1) {
      if (is_general(args)) kernel = apply_kernel<Walk, true, true>;
    }
    const size_t shared = Walk::entries(plan) * sizeof(Mapping<Compute<T>>);
    const Grid grid = fill_gpu(device, plan, kernel, shared);
    device.launch("norm's forward", kernel, grid, plan, args, static_cast<Compute<T>>(args.slope));
  };
  const bool aligned = pack_aligned<T>(args.input, args.residual, args.output);
  visit_plan<T, Purpose::kWrite>(args.shape, aligned, launch);
}

}  // namespace

void apply(const Device& device, const NormForward& args) {
  if (!args.output) return;
  if (args.dtype == DType::kInt8) {
    if (!takes_int8(args.activation))
      throw std::invalid_argument("this activation has no int8 kernel");
    launch_apply<int8_t>(device, args);
  } else {
    visit_float_type(args.dtype, [&](auto x) { launch_apply<decltype(x)>(device, args); });
  }
}

}  // namespace dnnl_norm::gpu
