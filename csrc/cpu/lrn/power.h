// d^-beta and 1 / d, with no intermediate that overflows.
#pragma once

#include <algorithm>
#include <cmath>

#include "cpu/simd/bundle.h"
#include "cpu/simd/exponential.h"

namespace dnnl_norm::cpu {

enum class Exponent { kThreeQuarters, kHalf, kOne, kAny };

template <class A, Exponent kKind>
class InversePower {
  using S = Simd<A>;
  using Value = typename S::Value;

 public:
  template <class B>
  struct Result {
    B power, reciprocal;
  };

  explicit InversePower(double beta)
      : beta_(beta),
        beta_high_(static_cast<A>(std::round(beta * 256) / 256)),
        beta_low_(static_cast<A>(beta - beta_high_)) {
    const double doublings = 0.8 * S::kExponentBias / std::max(1.0, std::abs(beta));
    lowest_ = bit_cast<Word>(static_cast<A>(std::exp2(-doublings)));
    span_ = bit_cast<Word>(static_cast<A>(std::exp2(doublings))) - lowest_;
  }

  template <int N>
  DN_INLINE Result<Bundle<A, N>> operator()(const Bundle<A, N>& d) const {
    auto furthest = above_lowest(d.part[0]);
#pragma GCC unroll 4
    for (int n = 1; n < N; ++n) {
      const auto distance = above_lowest(d.part[n]);
      furthest = distance > furthest ? distance : furthest;
    }
    if (__builtin_expect(S::all_below(furthest, span_), 1)) return approximate(d);
    const InversePower copy = *this;  // Keeps this one's address from escaping.
    return {d.map([&](Value part) DN_LAMBDA { return copy.carefully(part).power; }),
            d.map([&](Value part) DN_LAMBDA { return copy.carefully(part).reciprocal; })};
  }

 private:
  using Word = typename S::Word;
  using Words = typename S::Words;

  // Positive numbers order as their bits do. Smaller ones, negative ones and NaN come out large.
  DN_INLINE Words above_lowest(Value d) const { return bit_cast<Words>(d) - lowest_; }

  // An ordinary lane gets the same bits as it would among ordinary neighbours.
  __attribute__((noinline, cold)) Result<Value> carefully(Value d) const {
    const auto rough = approximate(Bundle<A, 1>{{d}});
    Result<Value> result{rough.power.part[0], rough.reciprocal.part[0]};
    for (int lane = 0; lane < S::kLanes; ++lane) {
      if (above_lowest(d)[lane] < span_) continue;
      result.power[lane] = static_cast<A>(std::pow(double{d[lane]}, -beta_));
      result.reciprocal[lane] = 1 / d[lane];
    }
    return result;
  }

  // Right to a few ulps for an ordinary d.
  template <class B>
  DN_INLINE Result<B> approximate(const B& d) const {
    const auto invert = [](Value x) DN_LAMBDA { return A(1) / x; };
    const auto root = [](Value x) DN_LAMBDA { return S::sqrt(x); };
    if constexpr (kKind == Exponent::kThreeQuarters && S::kIsFloat) {
      // With q near d^-1/4 and e = d q^4 - 1, d^-3/4 = q^3 (1 + e)^-3/4.
      const auto rsqrt = [](Value x) DN_LAMBDA { return S::rough_rsqrt(x); };
      const B q = (d * d.map(rsqrt)).map(rsqrt), q2 = q * q, q3 = q2 * q, q4 = q2 * q2;
      const B e = fma(d, q4, B::broadcast(-1));
      if constexpr (S::kRoughBits >= 14) {  // Then e^2 is below the rounding error.
        return {q3 * fma(e, B::broadcast(-0.75f), B::broadcast(1)),
                q4 * fma(e, B::broadcast(-1), B::broadcast(1))};
      }
      const B series = e * fma(e, B::broadcast(21.f / 32), B::broadcast(-0.75f));
      return {fma(q3, series, q3), fma(q4, e * (e + B::broadcast(-1)), q4)};
    } else if constexpr (kKind == Exponent::kThreeQuarters) {
      return {d.map(root).map(root) * d.map(invert), d.map(invert)};
    } else if constexpr (kKind == Exponent::kHalf) {
      const B power = d.map(root).map(invert);
      return {power, power * power};
    } else if constexpr (kKind == Exponent::kOne) {
      return {d.map(invert), d.map(invert)};
    } else {
      return {d.map([&](Value x) DN_LAMBDA { return general(x); }), d.map(invert)};
    }
  }

  // With d = m 2^e and m near 1, the large part of the exponent, beta_high_ * e, is exact.
  DN_INLINE Value general(Value d) const {
    const Word root_half = bit_cast<Word>(A(0.70710678118654752440)), one = bit_cast<Word>(A(1));
    const Words biased = (bit_cast<Words>(d) + (one - root_half)) >> S::kMantissaBits;
    const Value m = bit_cast<Value>(bit_cast<Words>(d) + one - (biased << S::kMantissaBits));
    const Value e = bit_cast<Value>(biased + bit_cast<Word>(S::kRounder)) - S::kExponentRounder;

    // ln(m) = 2 (s + s^3 / 3 + s^5 / 5 + ...)
    const Value s = (m - A(1)) / (m + A(1)), s2 = s * s;
    Value series{};
#pragma GCC unroll 16
    for (int odd = S::kIsFloat ? 9 : 21; odd > 0; odd -= 2) {
      series = S::fma(series, s2, S::broadcast(A(2 / kLn2 / odd)));
    }
    const Value high = e * -beta_high_;
    const Value low = S::fma(s * series, S::broadcast(static_cast<A>(-beta_)), e * -beta_low_);
    const Value rounded = high + low + S::kExponentRounder;
    const Value rest = (high - (rounded - S::kExponentRounder) + low) * A(kLn2);
    return exp_series<S, 0>(rest) * S::power_of_two(rounded);
  }

  double beta_;
  A beta_high_, beta_low_;
  Word lowest_, span_;  // The ordinary range, in which no step overflows.
};

}  // namespace dnnl_norm::cpu
