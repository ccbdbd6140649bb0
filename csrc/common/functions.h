// Functions that the costly activations share, for host and device.
//
// Beyond what activation.h asks of `M`, these and their callers use its fma, abs, exp, expm1, and
// at_most(value, scalar), which keeps NaN.
#pragma once

#include "common/dtype.h"

namespace dnnl_norm {

template <class M>
DN_INLINE typename M::Value sigmoid(const typename M::Value& z) {
  using A = typename M::Scalar;
  return A(1) / (A(1) + M::exp(-z));
}

}  // namespace dnnl_norm
