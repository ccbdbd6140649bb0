// Reading per-channel values.
#pragma once

#include "cuda/math.cuh"
#include "cuda/pack.cuh"

namespace dnnl_norm::gpu {

// One value of a ChannelVector. Fetching is apart from decoding, so that several fetches overlap.
class ChannelValue {
 public:
  DN_DEVICE ChannelValue(const ChannelVector& vector, int64_t channel) : vector_(vector) {
    const int64_t at = channel * vector.stride;
    const bool wide = vector.dtype == DType::kFloat64, single = vector.dtype == DType::kFloat32;
    if (vector.data && wide) double_ = static_cast<const double*>(vector.data)[at];
    if (vector.data && single) float_ = static_cast<const float*>(vector.data)[at];
    if (vector.data && !wide && !single) half_ = static_cast<const uint16_t*>(vector.data)[at];
  }

  DN_DEVICE double value_or(double absent) const { return vector_.data ? value() : absent; }

  DN_DEVICE double value() const {
    const float half =
        vector_.dtype == DType::kFloat16 ? to_compute(Float16{half_}) : to_compute(BFloat16{half_});
    const float single = vector_.dtype == DType::kFloat32 ? float_ : half;
    return vector_.dtype == DType::kFloat64 ? double_ : single;
  }

 private:
  const ChannelVector& vector_;
  double double_ = 0;
  float float_ = 0;
  uint16_t half_ = 0;
};

// What turns a channel's input into its output.
template <class A>
struct Mapping : Affine<A> {
  A slope;  // Only general kernels read it.
};

// A channel's statistics and parameters.
struct Channel {
  double mean, invstd, weight, bias, slope;

  DN_DEVICE Channel(const NormProblem& problem, int64_t index) {
    const ChannelValue m(problem.mean, index), v(problem.variance, index);
    const ChannelValue w(problem.weight, index), b(problem.bias, index), s(problem.slopes, index);
    mean = m.value(), weight = w.value_or(1), bias = b.value_or(0);
    slope = s.value_or(problem.slope);
    invstd = inverse_std(v.value(), problem.eps);
  }

  template <class A>
  DN_DEVICE Mapping<A> mapping() const {
    return {make_affine<A>(mean, invstd, weight, bias), static_cast<A>(slope)};
  }
};

template <class A>
DN_DEVICE A normalize(A x, const Affine<A>& affine) {
  return fused(x - affine.center, affine.scale, affine.shift);
}

}  // namespace dnnl_norm::gpu
