// Scalar arithmetic in float or double. The build turns contraction off, so the only fused
// operations are the calls to `fused`, and a formula has the same bits wherever it is inlined.
#pragma once

#include <cmath>

#include "cuda/device.cuh"

namespace dnnl_norm::gpu {

DN_DEVICE float fused(float a, float b, float c) { return fmaf(a, b, c); }
DN_DEVICE double fused(double a, double b, double c) { return fma(a, b, c); }

// Within 2 ulp, for a divisor below 2^126.
DN_DEVICE float quick_divide(float a, float b) { return __fdividef(a, b); }
DN_DEVICE double quick_divide(double a, double b) { return a / b; }

DN_DEVICE float inverse_root(float x) { return rsqrtf(x); }
DN_DEVICE double inverse_root(double x) { return rsqrt(x); }

DN_DEVICE int at_most(int64_t value, int most) {
  return value < most ? static_cast<int>(value) : most;
}

DN_DEVICE int clamp_to(int64_t value, int most) { return value < 0 ? 0 : at_most(value, most); }

// The arithmetic that common/activation.h asks for.
template <class A>
struct ScalarMath {
  using Scalar = A;
  using Value = A;
  using Mask = bool;

  static DN_INLINE A broadcast(A x) { return x; }
  static DN_INLINE A select(bool mask, A yes, A no) { return mask ? yes : no; }
  static DN_INLINE bool both(bool a, bool b) { return a && b; }
  static DN_INLINE bool less(A a, A b) { return a < b; }
  static DN_INLINE bool not_less_equal(A a, A b) { return !(a <= b); }
  static DN_INLINE A at_most(A x, A limit) { return limit < x ? limit : x; }
  static DN_INLINE A abs(A x) { return std::fabs(x); }
  static DN_INLINE A fma(A a, A b, A c) { return std::fma(a, b, c); }
  static DN_INLINE A exp(A x) { return std::exp(x); }
  static DN_INLINE A one_plus_exp(A x) { return 1 + std::exp(x); }
  static DN_INLINE A expm1(A x) { return std::expm1(x); }
};

}  // namespace dnnl_norm::gpu
