// d^-beta and 1 / d, with no intermediate that overflows.
#pragma once

#include <algorithm>
#include <cmath>

#include "cpu/simd.h"

namespace dnnl_norm::cpu {

enum class Exponent { kThreeQuarters, kHalf, kOne, kAny };

template <class A, Exponent kKind>
class InversePower {
  using S = Simd<A>;
  using Value = typename S::Value;

 public:
  struct Result {
    Value power, reciprocal;
  };

  explicit InversePower(double beta)
      : beta_(beta),
        beta_high_(static_cast<A>(std::round(beta * 256) / 256)),
        beta_low_(static_cast<A>(beta - beta_high_)),
        highest_(static_cast<A>(std::exp2(0.8 * S::kExponentBias / std::max(1.0, std::abs(beta))))),
        lowest_(1 / highest_) {}

  DN_INLINE Result operator()(Value d) const {
    const Result result = approximate(d);
    const unsigned ordinary =
        S::to_bits(S::both(S::less(S::broadcast(lowest_), d), S::less(d, S::broadcast(highest_))));
    if (__builtin_expect(ordinary == S::kAllLanes, 1)) return result;
    return {mend(result.power, d, ordinary, beta_), mend(result.reciprocal, d, ordinary, 1)};
  }

 private:
  static __attribute__((noinline, cold)) Value mend(Value power, Value d, unsigned ordinary,
                                                    double beta) {
    for (int lane = 0; lane < S::kLanes; ++lane) {
      if (!(ordinary >> lane & 1)) power[lane] = static_cast<A>(std::pow(double{d[lane]}, -beta));
    }
    return power;
  }

  // Right to a few ulps for d between lowest_ and highest_.
  DN_INLINE Result approximate(Value d) const {
    const Value one = S::broadcast(1);
    if constexpr (kKind == Exponent::kThreeQuarters && S::kIsFloat) {
      // With q near d^-1/4 and e = 1 - d q^4, d^-3/4 = q^3 (1 - e)^-3/4.
      const Value q = S::rough_rsqrt(d * S::rough_rsqrt(d)), q2 = q * q, q3 = q2 * q, q4 = q2 * q2;
      const Value e = S::fma(-d, q4, one);
      const Value series = e * S::fma(e, S::broadcast(21.f / 32), S::broadcast(0.75f));
      return {S::fma(q3, series, q3), S::fma(q4, S::fma(e, e, e), q4)};
    } else if constexpr (kKind == Exponent::kThreeQuarters) {
      const Value reciprocal = one / d;
      return {S::sqrt(S::sqrt(d)) * reciprocal, reciprocal};
    } else if constexpr (kKind == Exponent::kHalf) {
      const Value power = one / S::sqrt(d);
      return {power, power * power};
    } else if constexpr (kKind == Exponent::kOne) {
      return {one / d, one / d};
    } else {
      return {general(d), one / d};
    }
  }

  // With d = m 2^e and m near 1, the large part of the exponent, beta_high_ * e, is exact.
  DN_INLINE Value general(Value d) const {
    using Word = typename S::Word;
    using Words = typename S::Words;
    const Word root_half = bit_cast<Word>(A(0.70710678118654752440)), one = bit_cast<Word>(A(1));
    const Words biased = (bit_cast<Words>(d) + (one - root_half)) >> S::kMantissaBits;
    const Value m = bit_cast<Value>(bit_cast<Words>(d) + one - (biased << S::kMantissaBits));
    const Value e =
        bit_cast<Value>(biased + bit_cast<Word>(S::kRounder)) - (S::kRounder + S::kExponentBias);

    // ln(m) = 2 (s + s^3 / 3 + s^5 / 5 + ...)
    const Value s = (m - A(1)) / (m + A(1)), s2 = s * s;
    Value series{};
#pragma GCC unroll 16
    for (int odd = S::kIsFloat ? 9 : 21; odd > 0; odd -= 2) {
      series = S::fma(series, s2, S::broadcast(A(2 / S::kLn2 / odd)));
    }
    const Value high = e * -beta_high_;
    const Value low = S::fma(s * series, S::broadcast(static_cast<A>(-beta_)), e * -beta_low_);
    const Value rounded = high + low + S::kRounder;
    return S::scaled_exp((high - (rounded - S::kRounder) + low) * A(S::kLn2), rounded);
  }

  double beta_;
  A beta_high_, beta_low_, highest_, lowest_;
};

}  // namespace dnnl_norm::cpu
