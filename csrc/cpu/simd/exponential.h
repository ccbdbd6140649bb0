// The exponential function. `M` is a Simd, or a BundleMath.
#pragma once

#include "cpu/simd/simd.h"

namespace dnnl_norm::cpu {

inline constexpr double kLn2 = 0.693147180559945309417;

// The Taylor series of exp(r), from the term in r^kFirst on and divided by that power. It is right
// to the last place for |r| <= ln(2) / 2.
template <class M, int kFirst>
DN_INLINE typename M::Value exp_series(const typename M::Value& r) {
  using A = typename M::Scalar;
  constexpr int kDegree = Simd<A>::kIsFloat ? 7 : 13;
  double factorial = 1;
#pragma GCC unroll 16
  for (int term = 2; term <= kDegree; ++term) factorial *= term;
  auto sum = M::broadcast(A(1 / factorial));
#pragma GCC unroll 16
  for (int term = kDegree; term > kFirst; --term) {
    factorial /= term;
    sum = M::fma(sum, r, M::broadcast(A(1 / factorial)));
  }
  return sum;
}

// x as n ln(2) + rest, with `power` = 2^n. That is 0 or infinity beyond the normal numbers.
template <class M>
struct SplitExponent {
  typename M::Value rest, power;

  DN_INLINE explicit SplitExponent(const typename M::Value& any) {
    using A = typename M::Scalar;
    using S = Simd<A>;
    constexpr A kLn2High = A(0.693145751953125);  // Few bits, so its multiples are exact.
    constexpr A kLn2Low = A(1.42860682030941723212e-6);
    const auto x =
        M::at_most(M::at_least(any, A(-S::kExponentBias * kLn2)), A((S::kExponentBias + 1) * kLn2));
    const auto rounded = M::fma(x, M::broadcast(A(1 / kLn2)), M::broadcast(S::kRounder));
    const auto n = rounded - S::kRounder;
    rest = M::fma(n, M::broadcast(-kLn2Low), M::fma(n, M::broadcast(-kLn2High), x));
    power = M::power_of_two(rounded);
  }

  DN_INLINE typename M::Value exp() const { return exp_series<M, 0>(rest) * power; }

  DN_INLINE typename M::Value expm1() const {
    return M::fma(exp_series<M, 1>(rest) * rest, power, power - typename M::Scalar(1));
  }
};

}  // namespace dnnl_norm::cpu
