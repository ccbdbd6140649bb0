// The count, mean and spread of some of a channel's values, in the form that merges blocks.
#pragma once

#include "cuda/math.cuh"

namespace dnnl_norm::gpu {

// `m2` is the sum of squared distances from the mean.
template <class A>
struct Moments {
  using Scalar = double;
  double count, mean, m2;

  DN_DEVICE void add(const Moments& other) {
    const double sum = count + other.count, delta = other.mean - mean;
    // The share scales only a difference of means, so A's precision is enough for it.
    const double share = quick_divide(static_cast<A>(other.count), static_cast<A>(sum));
    const Moments both{sum, fused(delta, share, mean),
                       fused(delta * share, delta * count, m2 + other.m2)};
    if (other.count != 0) *this = count == 0 ? other : both;
  }
};

}  // namespace dnnl_norm::gpu
