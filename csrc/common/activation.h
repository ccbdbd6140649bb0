// The fused activations and their gradients, written once for CPU vectors and GPU scalars.
//
// `M` supplies the arithmetic: the types Scalar, Value and Mask, and the static functions
// broadcast, select, both, less, not_less_equal (true for NaN) and exp.
#pragma once

#include "common/dtype.h"

namespace dnnl_norm {

enum class Activation : int { kNone, kRelu, kLeakyRelu, kRelu6, kSilu, kHardswish };

// In the order of the enum.
inline constexpr const char* kActivationNames[] = {"none",  "relu", "leaky_relu",
                                                   "relu6", "silu", "hardswish"};

// Gated: the gradient depends on one bit per element, which forward keeps in the workspace.
DN_INLINE constexpr bool is_gated(Activation a) {
  return a == Activation::kRelu || a == Activation::kLeakyRelu || a == Activation::kRelu6;
}

// Smooth: backward rebuilds the activation's argument from the input and the residual.
DN_INLINE constexpr bool is_smooth(Activation a) { return a != Activation::kNone && !is_gated(a); }

// The workspace bit: whether the gradient at `z` passes unchanged. NaN goes the way stock's does.
template <Activation kAct, class M>
DN_INLINE typename M::Mask gate(typename M::Value z) {
  static_assert(is_gated(kAct));
  const auto zero = M::broadcast(0);
  if constexpr (kAct == Activation::kRelu) {
    return M::not_less_equal(z, zero);
  } else if constexpr (kAct == Activation::kLeakyRelu) {
    return M::less(zero, z);
  } else {
    return M::both(M::less(zero, z), M::less(z, M::broadcast(6)));
  }
}

template <Activation kAct, class M>
DN_INLINE typename M::Value activate(typename M::Value z, typename M::Scalar slope) {
  using Scalar = typename M::Scalar;
  if constexpr (kAct == Activation::kRelu) {
    return M::select(gate<kAct, M>(z), z, M::broadcast(0));
  } else if constexpr (kAct == Activation::kLeakyRelu) {
    return M::select(gate<kAct, M>(z), z, z * slope);
  } else if constexpr (kAct == Activation::kRelu6) {
    const auto six = M::broadcast(6);
    return M::select(M::less(six, z), six, activate<Activation::kRelu, M>(z, slope));
  } else if constexpr (kAct == Activation::kSilu) {
    return z / (Scalar(1) + M::exp(-z));
  } else if constexpr (kAct == Activation::kHardswish) {
    return z * (activate<Activation::kRelu6, M>(z + Scalar(3), slope) * Scalar(1.0 / 6));
  } else {
    return z;
  }
}

template <Activation kAct, class M>
DN_INLINE typename M::Value gated_gradient(typename M::Value dy, typename M::Mask open,
                                           typename M::Scalar slope) {
  static_assert(is_gated(kAct));
  return M::select(open, dy, kAct == Activation::kLeakyRelu ? dy * slope : M::broadcast(0));
}

template <Activation kAct, class M>
DN_INLINE typename M::Value smooth_gradient(typename M::Value dy, typename M::Value z) {
  static_assert(is_smooth(kAct));
  using Scalar = typename M::Scalar;
  if constexpr (kAct == Activation::kSilu) {
    const auto sigmoid = Scalar(1) / (Scalar(1) + M::exp(-z));
    return dy * sigmoid * (Scalar(1) + z * (Scalar(1) - sigmoid));
  } else {
    const auto ramp = dy * (z * Scalar(1.0 / 3) + Scalar(0.5));
    const auto above = M::select(M::less(z, M::broadcast(3)), ramp, dy);
    return M::select(M::not_less_equal(z, M::broadcast(-3)), above, M::broadcast(0));
  }
}

template <Activation kAct>
using ActivationTag = std::integral_constant<Activation, kAct>;

// Calls visit(ActivationTag<activation>{}).
template <class Visit>
void visit_activation(Activation activation, Visit&& visit) {
  switch (activation) {
    case Activation::kNone:
      return visit(ActivationTag<Activation::kNone>{});
    case Activation::kRelu:
      return visit(ActivationTag<Activation::kRelu>{});
    case Activation::kLeakyRelu:
      return visit(ActivationTag<Activation::kLeakyRelu>{});
    case Activation::kRelu6:
      return visit(ActivationTag<Activation::kRelu6>{});
    case Activation::kSilu:
      return visit(ActivationTag<Activation::kSilu>{});
    case Activation::kHardswish:
      return visit(ActivationTag<Activation::kHardswish>{});
  }
}

// ReLU6 differs from ReLU only in how its bits are set, so backward needs no kernels of its own.
constexpr Activation backward_activation(Activation a) {
  return a == Activation::kRelu6 ? Activation::kRelu : a;
}

}  // namespace dnnl_norm
