// The costly activations, on arrays of vectors. stages.h says how the loops call them.
#pragma once

#include "common/activation.h"
#include "cpu/simd/bundle.h"

namespace dnnl_norm::cpu {

// Replaces each vector of `z` by the activation's value, or by its gradient given `dy`. It rounds
// `count` up to whole bundles.
template <class A>
using Formula = void (*)(typename Simd<A>::Value* z, const typename Simd<A>::Value* dy, int count);

template <class A>
struct Formulas {
  Formula<A> value = nullptr, gradient = nullptr;  // Null unless the activation is costly.

  explicit Formulas(Activation activation);
};

}  // namespace dnnl_norm::cpu
