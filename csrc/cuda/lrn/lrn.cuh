// LRN's arithmetic, which its three kernels share.
#pragma once

#include "cuda/math.cuh"
#include "cuda/pack.cuh"

namespace dnnl_norm::gpu {

// Out of line, since it is long and kernels unroll around it.
template <class A>
__device__ __noinline__ A any_power(A base, A exponent) {
  return std::pow(base, exponent);
}

// With d = k + alpha * (a window's sum of squares).
template <class A>
struct LrnFactors {
  A power;    // d^-beta
  A inverse;  // 1 / d

  // What the element adds to the backward sum of each element in its window. This order keeps
  // the intermediates in range.
  DN_DEVICE A influence(A x, A dy) const { return (dy * power) * (x * inverse); }
};

template <class A>
class LrnFormula {
 public:
  explicit LrnFormula(const Lrn& args)
      : alpha_(static_cast<A>(args.alpha)),
        beta_(static_cast<A>(args.beta)),
        k_(static_cast<A>(args.k)),
        coupling_(static_cast<A>(-2 * args.alpha * args.beta)) {}

  // Takes many sums at once, so as to choose the form of the power once.
  template <int kCount>
  DN_DEVICE void factors(const A (&sums)[kCount], LrnFactors<A> (&results)[kCount]) const {
    const auto fill = [&](auto form) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) results[i] = form(fused(alpha_, sums[i], k_));
    };
    if (beta_ == A{0.75}) {
      fill([](A d) {
        const A root = inverse_root(d);
        return LrnFactors<A>{quick_divide(root, inverse_root(root)), root * root};
      });
    } else if (beta_ == A{0.5}) {
      fill([](A d) {
        const A root = inverse_root(d);
        return LrnFactors<A>{root, root * root};
      });
    } else {
      fill([&](A d) {
        const A inverse = 1 / d;
        return LrnFactors<A>{beta_ == 1 ? inverse : any_power(d, -beta_), inverse};
      });
    }
  }

  DN_DEVICE LrnFactors<A> factors(A sum) const {
    LrnFactors<A> result[1];
    factors({sum}, result);
    return result[0];
  }

  // `direct` is dy * power, and `influences` the mirrored window's sum.
  DN_DEVICE A gradient(A x, A direct, A influences) const {
    return fused(coupling_, x * influences, direct);
  }

 private:
  A alpha_, beta_, k_, coupling_;
};

// Calls visit(T{}, std::bool_constant<whether this is backward>{}).
template <class Visit>
void visit_lrn(const Lrn& args, Visit visit) {
  visit_float_type(args.dtype, [&](auto element) {
    args.grad_output ? visit(element, std::true_type{}) : visit(element, std::false_type{});
  });
}

}  // namespace dnnl_norm::gpu
