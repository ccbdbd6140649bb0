// The exponential function. `M` is a Simd, or a BundleMath.
#pragma once

#include "common/functions.h"
#include "cpu/simd/simd.h"

namespace dnnl_norm::cpu {

inline constexpr double kLn2 = 0.693147180559945309417;

// A polynomial for exp(r) if kFirst is 0, or for (exp(r) - 1) / r if it is 1. It is right to the
// last place for |r| <= ln(2) / 2.
template <class M, int kFirst>
DN_INLINE typename M::Value exp_series(const typename M::Value& r) {
  using A = typename M::Scalar;
  if constexpr (Simd<A>::kIsFloat) {
    // A minimax fit with a relative error of 1.3e-8. Taylor's series would need one more term.
    const auto rest =
        polynomial<M>(r, 0.00138825166, 0.0083665472, 0.0416672007, 0.166665434, 0.499999981, 1);
    return kFirst ? rest : M::fma(rest, r, M::broadcast(1));
  } else {
    constexpr int kDegree = 13;  // Of Taylor's series.
    double factorial = 1;
#pragma GCC unroll 16
    for (int term = 2; term <= kDegree; ++term) factorial *= term;
    auto sum = M::broadcast(1 / factorial);
#pragma GCC unroll 16
    for (int term = kDegree; term > kFirst; --term) {
      factorial /= term;
      sum = M::fma(sum, r, M::broadcast(1 / factorial));
    }
    return sum;
  }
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
    const auto rounded = M::fma(x, M::broadcast(A(1 / kLn2)), M::broadcast(S::kExponentRounder));
    const auto n = rounded - S::kExponentRounder;
    rest = M::fma(n, M::broadcast(-kLn2Low), M::fma(n, M::broadcast(-kLn2High), x));
    power = M::power_of_two(rounded);
  }

  DN_INLINE typename M::Value exp() const { return exp_series<M, 0>(rest) * power; }

  DN_INLINE typename M::Value one_plus_exp() const {
    return M::fma(exp_series<M, 0>(rest), power, M::broadcast(1));
  }

  DN_INLINE typename M::Value expm1() const {
    return M::fma(exp_series<M, 1>(rest) * rest, power, power - typename M::Scalar(1));
  }
};

}  // namespace dnnl_norm::cpu
