// The fused activations. Each is one struct in the list below, written once for CPU vectors, GPU
// scalars and, in the backward that can be differentiated again, tensors.
//
// `M` supplies the arithmetic: the types Scalar, Value and Mask; the operators on values; and the
// static functions broadcast, select, both, less and not_less_equal (true for NaN). A Costly
// activation may also use what common/functions.h lists.
#pragma once

#include "common/dtype.h"
#include "common/functions.h"

namespace dnnl_norm {

// Every activation has kName, and value<M>(z, slope), which takes 0 to 0, as masks rely on. Its
// base says what else.
struct AnyActivation {
  static constexpr bool kGated = false, kNeedsArgument = false, kCostly = false;
  static constexpr bool kLeaks = false;    // A closed gate passes the gradient times the slope.
  static constexpr bool kLearned = false;  // The slope is a parameter, so it comes as a Value.
  static constexpr bool kTakesInt8 = false;
};

// One bit per element decides the gradient, and forward keeps it in the workspace. gate<M>(z) says
// whether the gradient passes unchanged. NaN goes the way stock's does.
struct Gated : AnyActivation {
  static constexpr bool kGated = true;
};

// Backward rebuilds z from the input and the residual, and calls gradient<M>(dy, z).
struct NeedsArgument : AnyActivation {
  static constexpr bool kNeedsArgument = true;
};

// The same, and bound by arithmetic rather than by memory.
struct Costly : NeedsArgument {
  static constexpr bool kCostly = true;
};

struct Identity : AnyActivation {
  static constexpr const char* kName = nullptr;
  static constexpr bool kTakesInt8 = true;

  template <class M, class V>
  static DN_INLINE V value(V z, typename M::Scalar) {
    return z;
  }
};

struct Relu : Gated {
  static constexpr const char* kName = "relu";
  static constexpr bool kTakesInt8 = true;

  template <class M, class V>
  static DN_INLINE typename M::Mask gate(V z) {
    return M::not_less_equal(z, M::broadcast(0));
  }

  template <class M, class V>
  static DN_INLINE V value(V z, typename M::Scalar) {
    return M::select(gate<M>(z), z, M::broadcast(0));
  }
};

struct LeakyRelu : Gated {
  static constexpr const char* kName = "leaky_relu";
  static constexpr bool kLeaks = true, kTakesInt8 = true;

  template <class M, class V>
  static DN_INLINE typename M::Mask gate(V z) {
    return M::less(M::broadcast(0), z);
  }

  template <class M, class V>
  static DN_INLINE V value(V z, typename M::Scalar slope) {
    return M::select(gate<M>(z), z, z * slope);
  }
};

struct Relu6 : Gated {
  static constexpr const char* kName = "relu6";

  template <class M, class V>
  static DN_INLINE typename M::Mask gate(V z) {
    return M::both(M::less(M::broadcast(0), z), M::less(z, M::broadcast(6)));
  }

  template <class M, class V>
  static DN_INLINE V value(V z, typename M::Scalar slope) {
    const V six = M::broadcast(6);
    return M::select(M::less(six, z), six, Relu::value<M>(z, slope));
  }
};

struct Silu : Costly {
  static constexpr const char* kName = "silu";

  template <class M, class V, class A = typename M::Scalar>
  static DN_INLINE V value(V z, A) {
    return z / M::one_plus_exp(-z);
  }

  template <class M, class V, class A = typename M::Scalar>
  static DN_INLINE V gradient(V dy, V z) {
    const V s = sigmoid<M>(z);
    return dy * s * M::fma(z, A(1) - s, M::broadcast(1));
  }
};

struct Hardswish : NeedsArgument {
  static constexpr const char* kName = "hardswish";

  template <class M, class V, class A = typename M::Scalar>
  static DN_INLINE V value(V z, A slope) {
    return z * (Relu6::value<M>(z + A(3), slope) * A(1.0 / 6));
  }

  template <class M, class V, class A = typename M::Scalar>
  static DN_INLINE V gradient(V dy, V z) {
    const V ramp = dy * (z * A(1.0 / 3) + A(0.5));
    const V above = M::select(M::less(z, M::broadcast(3)), ramp, dy);
    return M::select(M::not_less_equal(z, M::broadcast(-3)), above, M::broadcast(0));
  }
};

// z times the normal distribution function, by way of its tail beyond a = |z|.
struct Gelu : Costly {
  static constexpr const char* kName = "gelu";
  static constexpr double kNoTail = 40;

  template <class M, class V, class A = typename M::Scalar>
  static DN_INLINE V value(V z, A slope) {
    const V a = M::at_most(M::abs(z), A(kNoTail)), bell = M::exp(a * a * A(-0.5));
    return Relu::value<M>(z, slope) - a * bell * scaled_normal_tail<M>(a);
  }

  template <class M, class V, class A = typename M::Scalar>
  static DN_INLINE V gradient(V dy, V z) {
    const V a = M::at_most(M::abs(z), A(kNoTail)), bell = M::exp(a * a * A(-0.5));
    const V at_minus_a =
        bell * M::fma(a, M::broadcast(A(-kInverseRootOfTwoPi)), scaled_normal_tail<M>(a));
    return dy * M::select(M::less(z, M::broadcast(0)), at_minus_a, A(1) - at_minus_a);
  }
};

// (1 + tanh(u)) / 2 is sigmoid(2 u), which does not cancel. Here 2 u = kLinear z + kCubic z^3.
struct GeluTanh : Costly {
  static constexpr const char* kName = "gelu_tanh";
  static constexpr double kLinear = 4 * kInverseRootOfTwoPi, kCubic = 0.044715 * kLinear;

  template <class M, class V>
  static DN_INLINE V value(V z, typename M::Scalar) {
    return z / M::one_plus_exp(z * polynomial<M>(z * z, -kCubic, -kLinear));
  }

  template <class M, class V, class A = typename M::Scalar>
  static DN_INLINE V gradient(V dy, V z) {
    const V a = M::at_most(M::abs(z), A(30)), square = a * a;  // Beyond that, `e` is 0.
    const V e = M::exp(a * polynomial<M>(square, -kCubic, -kLinear));
    const V upper = A(1) / (A(1) + e), lower = e * upper;  // The sigmoids at `a` and at -a.
    const V steepness = upper * lower * polynomial<M>(square, 3 * kCubic, kLinear);
    return dy * M::fma(z, steepness, M::select(M::less(z, M::broadcast(0)), lower, upper));
  }
};

// With e = exp(z) and n = e (e + 2), tanh(softplus(z)) is n / (n + 2).
struct Mish : Costly {
  static constexpr const char* kName = "mish";
  static constexpr double kSaturated = 22;  // There that rounds to 1, and n still fits in a float.

  template <class M, class V, class A = typename M::Scalar>
  static DN_INLINE V value(V z, A) {
    const V e = M::exp(M::at_most(z, A(kSaturated))), n = e * (e + A(2));
    return z * (n / (n + A(2)));
  }

  template <class M, class V, class A = typename M::Scalar>
  static DN_INLINE V gradient(V dy, V z) {
    z = M::at_most(z, A(kSaturated));
    const V e = M::exp(z), n = e * (e + A(2)), r = A(1) / (n + A(2));
    return dy * (r * M::fma(z, M::fma(e, e, e) * r * A(4), n));
  }
};

struct Elu : Costly {
  static constexpr const char* kName = "elu";

  template <class M, class V>
  static DN_INLINE V value(V z, typename M::Scalar) {
    return M::select(M::less(M::broadcast(0), z), z, M::expm1(M::at_most(z, 0)));
  }

  template <class M, class V>
  static DN_INLINE V gradient(V dy, V z) {
    return dy * M::exp(M::at_most(z, 0));
  }
};

struct Prelu : NeedsArgument {
  static constexpr const char* kName = "prelu";
  static constexpr bool kLearned = true;

  template <class M, class V>
  static DN_INLINE V value(V z, V slope) {
    return gradient<M>(z, z, slope);
  }

  template <class M, class V>
  static DN_INLINE V gradient(V dy, V z, V slope) {
    return M::select(M::less(M::broadcast(0), z), dy, dy * slope);
  }

  template <class M, class V>
  static DN_INLINE V slope_gradient(V dy, V z) {
    return M::select(M::less(M::broadcast(0), z), M::broadcast(0), dy * z);
  }
};

// An activation at run time: its place in the list.
enum class Activation : int {};

template <class... Members>
struct ActivationList {
  static constexpr int kCount = sizeof...(Members);
  static constexpr const char* kNames[] = {Members::kName...};

  // Calls visit(the activation's struct{}).
  template <class Visit>
  static DN_INLINE void visit(Activation activation, Visit visit) {
    int place = 0;
    (void)((activation == Activation{place++} && (visit(Members{}), true)) || ...);
  }

  // A bit for each member that has the property.
  template <bool... kHas>
  static constexpr unsigned kBits = [] {
    unsigned bits = 0, place = 0;
    ((bits |= unsigned{kHas} << place++), ...);
    return bits;
  }();

  static constexpr unsigned kGated = kBits<Members::kGated...>;
  static constexpr unsigned kNeedsArgument = kBits<Members::kNeedsArgument...>;
  static constexpr unsigned kLeaks = kBits<Members::kLeaks...>;
  static constexpr unsigned kLearned = kBits<Members::kLearned...>;
  static constexpr unsigned kTakesInt8 = kBits<Members::kTakesInt8...>;
};

using Activations = ActivationList<Identity, Relu, LeakyRelu, Relu6, Silu, Hardswish, Gelu,
                                   GeluTanh, Mish, Elu, Prelu>;

inline constexpr Activation kIdentity{0};

DN_INLINE bool is_gated(Activation a) { return Activations::kGated >> static_cast<int>(a) & 1; }
DN_INLINE bool needs_argument(Activation a) {
  return Activations::kNeedsArgument >> static_cast<int>(a) & 1;
}
DN_INLINE bool is_learned(Activation a) { return Activations::kLearned >> static_cast<int>(a) & 1; }
DN_INLINE bool leaks(Activation a) { return Activations::kLeaks >> static_cast<int>(a) & 1; }

DN_INLINE bool takes_int8(Activation a) {
  return Activations::kTakesInt8 >> static_cast<int>(a) & 1;
}

template <bool kLeaks, class M, class V>
DN_INLINE V gated_gradient(V dy, typename M::Mask open, typename M::Scalar slope) {
  return M::select(open, dy, kLeaks ? dy * slope : M::broadcast(0));
}

template <class Act, class M, class V>
DN_INLINE V gradient_at(const V& dy, const V& z, const V& slope) {
  if constexpr (Act::kLearned) {
    return Act::template gradient<M>(dy, z, slope);
  } else {
    return Act::template gradient<M>(dy, z);
  }
}

// What follows the normalization: activation(... + residual). The operators hold tensors in it, and
// the kernels pointers. The residual may be absent.
template <class FullSize, class PerChannel>
struct Epilogue {
  FullSize residual;
  Activation activation;
  double slope;
  PerChannel slopes;  // A learned activation has these in place of `slope`.
};

}  // namespace dnnl_norm
