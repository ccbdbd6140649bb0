// The arithmetic that common/activation.h asks for, in ATen operators that autograd can follow.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/special_erfcx.h>
#include <ATen/ops/where.h>

#include "common/activation.h"
#include "ops/tensor.h"

namespace dnnl_norm {

struct TensorMath {
  using Scalar = double;
  using Value = Tensor;
  using Mask = Tensor;

  // A tensor without axes takes the dtype and the device of those it meets.
  static Tensor broadcast(double x) { return at::scalar_tensor(x, at::kDouble); }
  static Tensor select(const Tensor& mask, const Tensor& a, const Tensor& b) {
    return at::where(mask, a, b);
  }
  static Tensor both(const Tensor& a, const Tensor& b) { return a & b; }
  static Tensor less(const Tensor& a, const Tensor& b) { return a < b; }
  static Tensor not_less_equal(const Tensor& a, const Tensor& b) { return ~(a <= b); }
  static Tensor fma(const Tensor& a, const Tensor& b, const Tensor& c) { return a * b + c; }
  static Tensor exp(const Tensor& x) { return x.exp(); }
  static Tensor one_plus_exp(const Tensor& x) { return 1 + x.exp(); }
  static Tensor expm1(const Tensor& x) { return x.expm1(); }
  static Tensor at_most(const Tensor& x, double limit) { return at::where(x > limit, limit, x); }
  // At 0 it has the derivative of one side, as the formula around it does.
  static Tensor abs(const Tensor& x) { return at::where(x < 0, -x, x); }
};

// The derivative of the usual formula is NaN where its exponential overflows.
template <>
inline Tensor sigmoid<TensorMath>(const Tensor& z) {
  return z.sigmoid();
}

template <>
inline Tensor scaled_normal_tail<TensorMath>(const Tensor& a) {
  return at::special_erfcx(a * std::sqrt(0.5)) * 0.5;
}

}  // namespace dnnl_norm
