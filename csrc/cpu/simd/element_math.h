// The arithmetic that common/activation.h asks for, on one vector whose results are bound for
// elements of type T. The activations that are not staged (norm/formulas.h) need no more than this.
#pragma once

#include "cpu/simd/exponential.h"

namespace dnnl_norm::cpu {

// `I` is a parameter so that its optional operations need to exist only where they are used.
template <class T, class I = Isa>
struct ElementMath : Simd<Compute<T>> {
  using S = Simd<Compute<T>>;
  using Value = typename S::Value;

  static DN_INLINE Value one_plus_exp(Value x) {
    if constexpr (sizeof(T) == 2 && I::kScalesByPowersOfTwo) {
      // exp(x) = 2^fraction(t) * 2^floor(t), for t = x / ln(2). This takes two thirds of the usual
      // operations. Rounding t costs up to |x| units in a float's last place, far below T's last.
      const Value t = x * static_cast<float>(1 / kLn2);
      const Value power = polynomial<S>(I::fraction(t), 0.00186713088, 0.00901702859, 0.0557999143,
                                        0.24016445, 0.693151312, 1);
      return I::scale_by_power_of_two(power, t) + 1;
    } else {
      return SplitExponent<S>(x).one_plus_exp();
    }
  }
};

}  // namespace dnnl_norm::cpu
