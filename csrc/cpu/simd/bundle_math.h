// The arithmetic that common/activation.h asks for, on whole bundles.
#pragma once

#include "cpu/simd/bundle.h"
#include "cpu/simd/exponential.h"

namespace dnnl_norm::cpu {

template <class A, int N>
struct BundleMath {
  using S = Simd<A>;
  using Scalar = A;
  using Value = Bundle<A, N>;

  struct Mask {
    typename S::Mask part[N];
  };

  static DN_INLINE Value broadcast(A x) { return Value::broadcast(x); }

  static DN_INLINE Mask less(const Value& a, const Value& b) {
    return mask([&](int n) DN_LAMBDA { return S::less(a.part[n], b.part[n]); });
  }

  static DN_INLINE Mask not_less_equal(const Value& a, const Value& b) {
    return mask([&](int n) DN_LAMBDA { return S::not_less_equal(a.part[n], b.part[n]); });
  }

  static DN_INLINE Mask both(const Mask& a, const Mask& b) {
    return mask([&](int n) DN_LAMBDA { return S::both(a.part[n], b.part[n]); });
  }

  static DN_INLINE Value select(const Mask& m, const Value& a, const Value& b) {
    return Value::make([&](int n) DN_LAMBDA { return S::select(m.part[n], a.part[n], b.part[n]); });
  }

  static DN_INLINE Value fma(const Value& a, const Value& b, const Value& c) {
    return Value::make([&](int n) DN_LAMBDA { return S::fma(a.part[n], b.part[n], c.part[n]); });
  }

  static DN_INLINE Value at_most(const Value& x, A limit) {
    return x.map([&](auto part) DN_LAMBDA { return S::at_most(part, limit); });
  }

  static DN_INLINE Value at_least(const Value& x, A limit) {
    return x.map([&](auto part) DN_LAMBDA { return S::at_least(part, limit); });
  }

  static DN_INLINE Value abs(const Value& x) {
    return x.map([](auto part) DN_LAMBDA { return S::abs(part); });
  }

  static DN_INLINE Value power_of_two(const Value& rounded) {
    return rounded.map([](auto part) DN_LAMBDA { return S::power_of_two(part); });
  }

  static DN_INLINE Value exp(const Value& x) { return SplitExponent<BundleMath>(x).exp(); }
  static DN_INLINE Value expm1(const Value& x) { return SplitExponent<BundleMath>(x).expm1(); }
  static DN_INLINE Value one_plus_exp(const Value& x) {
    return SplitExponent<BundleMath>(x).one_plus_exp();
  }

 private:
  template <class Make>
  static DN_INLINE Mask mask(Make make_part) {
    Mask result;
#pragma GCC unroll 4
    for (int n = 0; n < N; ++n) result.part[n] = make_part(n);
    return result;
  }
};

}  // namespace dnnl_norm::cpu
