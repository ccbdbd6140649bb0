// Several registers worked on in step. A long chain of dependent operations leaves the processor
// idle, and interleaving independent chains fills the gaps.
#pragma once

#include "cpu/simd/simd.h"

namespace dnnl_norm::cpu {

inline constexpr int kMaxBundle = 4;

template <class A, int N>
struct Bundle {
  using S = Simd<A>;
  using Value = typename S::Value;

  Value part[N];

  template <class Make>
  static DN_INLINE Bundle make(Make make_part) {
    Bundle bundle;
#pragma GCC unroll 4
    for (int n = 0; n < N; ++n) bundle.part[n] = make_part(n);
    return bundle;
  }

  template <class Function>
  DN_INLINE Bundle map(Function function) const {
    return make([&](int n) DN_LAMBDA { return function(part[n]); });
  }

  static DN_INLINE Bundle broadcast(A x) {
    return make([&](int) DN_LAMBDA { return S::broadcast(x); });
  }

  template <class T, class Count = Full>
  static DN_INLINE Bundle load(const T* from, Count count = {}) {
    return make([&](int n) DN_LAMBDA { return S::load(from + n * S::kLanes, count); });
  }

  template <class T, class Count = Full>
  DN_INLINE void store(T* to, Count count = {}, bool streaming = false) const {
#pragma GCC unroll 4
    for (int n = 0; n < N; ++n) S::store(to + n * S::kLanes, part[n], count, streaming);
  }

  template <class T>
  static DN_INLINE void prefetch(const T* array, int64_t index) {
#pragma GCC unroll 4
    for (int line = 0; line < N * S::kLanes; line += 64 / sizeof(T))
      cpu::prefetch(array, index + line);
  }

#define DN_BUNDLE_OPERATOR(op)                                                            \
  friend DN_INLINE Bundle operator op(const Bundle& a, const Bundle& b) {                 \
    return make([&](int n) DN_LAMBDA { return a.part[n] op b.part[n]; });                 \
  }                                                                                       \
  friend DN_INLINE Bundle operator op(const Bundle& a, A b) { return a op broadcast(b); } \
  friend DN_INLINE Bundle operator op(A a, const Bundle& b) { return broadcast(a) op b; }

  DN_BUNDLE_OPERATOR(+)
  DN_BUNDLE_OPERATOR(-)
  DN_BUNDLE_OPERATOR(*)
  DN_BUNDLE_OPERATOR(/)
#undef DN_BUNDLE_OPERATOR

  DN_INLINE Bundle operator-() const {
    return make([&](int n) DN_LAMBDA { return -part[n]; });
  }

  friend DN_INLINE Bundle fma(const Bundle& a, const Bundle& b, const Bundle& c) {
    return make([&](int n) DN_LAMBDA { return S::fma(a.part[n], b.part[n], c.part[n]); });
  }
};

// Calls visit(a Bundle that gives the type, index, count) until [begin, end) is covered.
template <class A, class Visit>
DN_INLINE void for_each_bundle(int64_t begin, int64_t end, Visit visit) {
  constexpr int kLanes = Simd<A>::kLanes;
  for (; begin + kMaxBundle * kLanes <= end; begin += kMaxBundle * kLanes)
    visit(Bundle<A, kMaxBundle>{}, begin, Full{});
  if (kLanes == 16 && begin + 2 * kLanes <= end) {  // Common channel counts leave this much.
    visit(Bundle<A, 2>{}, begin, Full{});
    begin += 2 * kLanes;
  }
  for (; begin + kLanes <= end; begin += kLanes) visit(Bundle<A, 1>{}, begin, Full{});
  if (begin < end) visit(Bundle<A, 1>{}, begin, static_cast<int>(end - begin));
}

}  // namespace dnnl_norm::cpu
