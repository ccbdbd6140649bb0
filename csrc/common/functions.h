// Functions that the costly activations share, for host and device.
//
// Beyond what activation.h asks of `M`, these and their callers use its fma, abs, exp, expm1,
// one_plus_exp, and at_most(value, scalar), which keeps NaN.
#pragma once

#include "common/dtype.h"

namespace dnnl_norm {

inline constexpr double kInverseRootOfTwoPi = 0.398942280401432677940;

template <class M>
DN_INLINE typename M::Value sigmoid(const typename M::Value& z) {
  return typename M::Scalar(1) / M::one_plus_exp(-z);
}

// Horner's rule, from the highest power's coefficient down.
template <class M, class... Rest>
DN_INLINE typename M::Value polynomial(const typename M::Value& x, double highest, Rest... rest) {
  using A = typename M::Scalar;
  auto sum = M::broadcast(A(highest));
  ((sum = M::fma(sum, x, M::broadcast(A(rest)))), ...);
  return sum;
}

// The standard normal distribution's tail beyond a >= 0, divided by exp(-a^2 / 2). That is nearly a
// multiple of r = 1 / (a + c), and the polynomials are Chebyshev fits of the factor. They are right
// to about two roundings, as far out as the tail is a normal number.
template <class M>
DN_INLINE typename M::Value scaled_normal_tail(const typename M::Value& a) {
  using A = typename M::Scalar;
  using V = typename M::Value;
  if constexpr (sizeof(A) == 4) {
    const V r = A(1) / (a + A(3));
    return r * polynomial<M>(r, -484.352295, 905.180603, -628.204895, 171.74881, -15.4733925,
                             10.0259056, 3.01235414, 1.20307422, 0.398850322);
  } else {
    const V r = A(1) / (a + A(5)), u = (a - A(5)) * r;  // So many powers of r would cancel.
    const V fit = polynomial<M>(
        u, 2.2061860857956886e-09, 7.573702456952603e-09, -1.0623937439932971e-08,
        -6.65400740125251e-08, 4.385236079192329e-08, 4.343124300104718e-07, -3.376318795644607e-07,
        -2.770264894685992e-06, 3.981274923141603e-06, 1.6681694446690882e-05,
        -4.976288868029808e-05, -5.937586780212169e-05, 0.0005448990707733159,
        -0.0007978693739469138, -0.0029933767701593532, 0.020795066797416595, -0.06911863870640436,
        0.16502036617051113, -0.31353315667129955, 0.49530561596997386, -0.6653825028900567,
        0.769193049750063);
    return r * fit;
  }
}

}  // namespace dnnl_norm
