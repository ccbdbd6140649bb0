// What both of BatchNorm's backward phases start from: the gradient at the activation's argument.
#pragma once

#include "cuda/batch_norm/channel.cuh"
#include "cuda/batch_norm/walk.cuh"

namespace dnnl_norm::gpu {

// Of each tensor. Backward reads at least two, so four loads are in flight.
inline constexpr int kGradientPacks = 2;

// A walk's next packs of everything that backward reads.
template <class Walk, bool kSmooth>
class GradientBatch : public Batch<Walk, kGradientPacks> {
  using Base = Batch<Walk, kGradientPacks>;
  using T = typename Walk::Element;
  using A = Compute<T>;
  using M = ScalarMath<A>;

 public:
  DN_DEVICE GradientBatch(Walk& walk, const BatchNormBackward& args)
      : Base(walk),
        activation_(args.activation),
        x_{args.input},
        dy_{args.grad_output},
        residual_{kSmooth ? args.residual : nullptr} {
#pragma unroll
    for (int i = 0; i < kGradientPacks; ++i) {
      const Spot& spot = this->spots[i];
      const bool stored = !kSmooth && activation_ != Activation::kNone && spot.size != 0;
      octet_bits_[i] = stored ? args.workspace[static_cast<uint64_t>(spot.index) / kOctet] : 0xff;
    }
    this->load(x_, dy_, residual_);
  }

  DN_DEVICE A x(int i, int lane) const { return x_.packs[i][lane]; }

  // Fills `g` for pack i. Only a smooth activation calls affine(lane).
  template <class GetAffine>
  DN_DEVICE void gradient(int i, A slope, GetAffine affine, A (&g)[kLanes<T>]) const {
    if constexpr (kSmooth) {
      activation_ == Activation::kSilu ? smooth<Activation::kSilu>(i, affine, g)
                                       : smooth<Activation::kHardswish>(i, affine, g);
    } else {
      // No activation is a ReLU whose gates are all open.
      activation_ == Activation::kLeakyRelu ? gated<Activation::kLeakyRelu>(i, slope, g)
                                            : gated<Activation::kRelu>(i, slope, g);
    }
  }

 private:
  template <Activation kAct>
  DN_DEVICE void gated(int i, A slope, A (&g)[kLanes<T>]) const {
    const unsigned bits = octet_bits_[i] >> threadIdx.x * kLanes<T> % kOctet;
#pragma unroll
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      g[lane] = gated_gradient<kAct, M>(dy_.packs[i][lane], bits & 1u << lane, slope);
    }
  }

  template <Activation kAct, class GetAffine>
  DN_DEVICE void smooth(int i, GetAffine affine, A (&g)[kLanes<T>]) const {
#pragma unroll
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      const A z = normalize(x(i, lane), affine(lane)) + residual_.packs[i][lane];
      g[lane] = smooth_gradient<kAct, M>(dy_.packs[i][lane], z);
    }
  }

  Activation activation_;
  typename Base::Source x_, dy_, residual_;
  unsigned octet_bits_[kGradientPacks];
};

// Calls visit(T{}, std::bool_constant<whether the activation is smooth>{}).
template <class Visit>
void visit_gradient(const BatchNormBackward& args, Visit visit) {
  visit_float_type(args.dtype, [&](auto element) {
    is_smooth(args.activation) ? visit(element, std::true_type{})
                               : visit(element, std::false_type{});
  });
}

}  // namespace dnnl_norm::gpu
