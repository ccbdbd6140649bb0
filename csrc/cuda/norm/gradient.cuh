// What both of the backward phases start from: the gradient at the activation's argument.
#pragma once

#include "cuda/norm/channel.cuh"
#include "cuda/norm/walk.cuh"

namespace dnnl_norm::gpu {

// Of each tensor. Backward reads at least two, so four loads are in flight.
inline constexpr int kGradientPacks = 2;

// Whether the workspace's bits are in another order than the tensors' elements.
DN_DEVICE bool is_reordered(const Plan& plan, const NormBackward& args) {
  return args.workspace && !args.order.matches(read_tag(args.workspace, plan.numel));
}

// The byte that a workspace in the tensors' order would hold for the pack at `spot`.
DN_DEVICE unsigned gather_bits(const Plan& plan, const NormBackward& args, const Spot& spot) {
  const uint64_t tag = read_tag(args.workspace, plan.numel);
  unsigned bits = 0;
#pragma unroll 1
  for (int lane = 0; lane < spot.size; ++lane) {
    const uint64_t index = spot.index + lane, from = args.order.position(index, tag);
    if (from >= static_cast<uint64_t>(plan.numel)) continue;
    bits |= (args.workspace[from / kOctet] >> from % kOctet & 1u) << index % kOctet;
  }
  return bits;
}

// What a kernel finds the gradient from. A general one takes either, and a mask and slopes.
enum class From { kBits, kArgument, kGeneral };

// A walk's next packs of everything that backward reads.
template <class Walk, From kFrom>
class GradientBatch : public Batch<Walk, kGradientPacks, kFrom == From::kGeneral> {
  static constexpr bool kGeneral = kFrom == From::kGeneral;
  using Base = Batch<Walk, kGradientPacks, kGeneral>;
  using T = typename Walk::Element;
  using A = Compute<T>;
  using M = ScalarMath<A>;

 public:
  DN_DEVICE GradientBatch(Walk& walk, const NormBackward& args, bool reordered)
      : Base(walk, args.mask_bits),
        activation_(args.activation),
        x_{args.input},
        dy_{args.grad_output},
        residual_{kFrom == From::kBits ? nullptr : args.residual} {
#pragma unroll
    for (int i = 0; i < kGradientPacks; ++i) {
      const Spot& spot = this->spots[i];
      const bool stored = !rebuilds() && activation_ != kIdentity && spot.size != 0;
      octet_bits_[i] = stored ? args.workspace[static_cast<uint64_t>(spot.index) / kOctet] : 0xff;
    }
    if (reordered) {
#pragma unroll
      for (int i = 0; i < kGradientPacks; ++i) {
        octet_bits_[i] = gather_bits(walk.plan, args, this->spots[i]);
      }
    }
    this->load(x_, dy_, residual_);
  }

  DN_DEVICE A x(int i, int lane) const { return x_.packs[i][lane]; }

  // Fills `g` for pack i. An activation that needs its argument calls mapping(lane), and a learned
  // one also add_to_slope(lane, a term of the slope's gradient).
  template <class GetMapping, class AddToSlope>
  DN_DEVICE void gradient(int i, A slope, GetMapping mapping, AddToSlope add_to_slope,
                          A (&g)[kLanes<T>]) const {
    if (rebuilds()) {
      A z[kLanes<T>];
#pragma unroll
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        z[lane] = normalize(x(i, lane), mapping(lane)) + residual_.packs[i][lane];
        g[lane] = dy_.packs[i][lane];
      }
      Activations::visit(activation_, [&](auto act) {
        using Act = decltype(act);
        if constexpr (Act::kNeedsArgument && (kGeneral || !Act::kLearned)) {
#pragma unroll
          for (int lane = 0; lane < kLanes<T>; ++lane) {
            if constexpr (Act::kLearned) {
              add_to_slope(lane, Act::template slope_gradient<M>(g[lane], z[lane]));
            }
            g[lane] = gradient_at<Act, M>(g[lane], z[lane], mapping(lane).slope);
          }
        }
      });
    } else {
      // The identity's gates are all open.
      leaks(activation_) ? gated<true>(i, slope, g) : gated<false>(i, slope, g);
    }
  }

 private:
  DN_DEVICE bool rebuilds() const {
    return kGeneral ? needs_argument(activation_) : kFrom == From::kArgument;
  }

  template <bool kLeaks>
  DN_DEVICE void gated(int i, A slope, A (&g)[kLanes<T>]) const {
    const unsigned bits = octet_bits_[i] >> threadIdx.x * kLanes<T> % kOctet;
#pragma unroll
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      g[lane] = gated_gradient<kLeaks, M>(dy_.packs[i][lane], bits & 1u << lane, slope);
    }
  }

  Activation activation_;
  typename Base::Source x_, dy_, residual_;
  unsigned octet_bits_[kGradientPacks];
};

// Calls visit(T{}, std::integral_constant<From, the kernel that `args` needs>{}).
template <class Visit>
void visit_gradient(const NormBackward& args, Visit visit) {
  visit_float_type(args.dtype, [&](auto x) {
    if (is_general(args)) return visit(x, std::integral_constant<From, From::kGeneral>{});
    needs_argument(args.activation) ? visit(x, std::integral_constant<From, From::kArgument>{})
                                    : visit(x, std::integral_constant<From, From::kBits>{});
  });
}

}  // namespace dnnl_norm::gpu
