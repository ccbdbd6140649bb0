// The costly activations, on arrays of vectors. stages.h says how the loops call them.
#pragma once

#include "common/activation.h"
#include "cpu/simd/bundle.h"
#include "cpu/simd/element_math.h"

namespace dnnl_norm::cpu {

// Whether the loops leave an activation to a Formula. SiLU is the commonest and the shortest, and
// with AVX-512's 32 registers it fits into the loops themselves. That saves Zen 5 a fifth of the
// time.
template <class Act>
inline constexpr bool kIsStaged =
    Act::kCostly && !(std::is_same_v<Act, Silu> && kVectorBytes == 64);

// Replaces each vector of `z` by the activation's value, or by its gradient given `dy`. It rounds
// `count` up to whole bundles.
template <class A>
using Formula = void (*)(typename Simd<A>::Value* z, const typename Simd<A>::Value* dy, int count);

template <class A>
struct Formulas {
  Formula<A> value = nullptr, gradient = nullptr;  // Null unless the activation is staged.

  explicit Formulas(Activation activation);
};

// Both arrays must have room for whole bundles.
template <class Value>
DN_INLINE void run_formula(void (*formula)(Value*, const Value*, int), Value* z, Value* dy,
                           int count) {
  // Whatever the rest of the last bundle held could be subnormal, and slow.
  for (int n = count; n % kMaxBundle; ++n) z[n] = dy[n] = Value{};
  formula(z, dy, count);
}

}  // namespace dnnl_norm::cpu
