#include "cpu/norm/formulas.h"

#include "cpu/simd/bundle_math.h"

namespace dnnl_norm::cpu {
namespace {

template <class A, class Act, bool kGradient, class Value = typename Simd<A>::Value>
void evaluate(Value* z, const Value* dy, int count) {
  using M = BundleMath<A, kMaxBundle>;
  using B = typename M::Value;
  const auto bundle = [](const Value* from)
                          DN_LAMBDA { return B::load(reinterpret_cast<const A*>(from)); };
  for (int n = 0; n < count; n += kMaxBundle) {
    A* const to = reinterpret_cast<A*>(z + n);
    if constexpr (kGradient) {
      Act::template gradient<M>(bundle(dy + n), bundle(z + n)).store(to);
    } else {
      Act::template value<M>(bundle(z + n), A(0)).store(to);
    }
  }
}

}  // namespace

template <class A>
Formulas<A>::Formulas(Activation activation) {
  Activations::visit(activation, [&](auto act) {
    if constexpr (kIsStaged<decltype(act)>) {
      value = evaluate<A, decltype(act), false>;
      gradient = evaluate<A, decltype(act), true>;
    }
  });
}

template struct Formulas<float>;
template struct Formulas<double>;

}  // namespace dnnl_norm::cpu
