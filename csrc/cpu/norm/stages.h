// How the loops run a costly activation, whose formula is one long chain of dependent operations.
//
// They visit each short stretch twice. The first stage queues the activation's arguments. The
// formula then goes through the queue by bundles, and the last stage takes its results in the same
// order. All staged activations therefore share one compiled copy of the loops.
#pragma once

#include "cpu/norm/affine.h"
#include "cpu/norm/formulas.h"
#include "cpu/norm/mask.h"

namespace dnnl_norm::cpu {

// The most that a stretch may queue, in bytes of vectors.
inline constexpr int kQueueBytes = 4096;
// How many steps of a loop make a stretch, so that even one stream fills a bundle.
inline constexpr int kStepsPerStretch = 4;

// What the first stage gives the loops that sum.
struct Queued {
  template <class Mask>
  DN_INLINE Queued only(Mask) const {
    return {};
  }
};

template <class T, bool kBackward, Masked kMasked>
struct FirstStage {
  using Element = T;
  using S = Simd<Compute<T>>;
  static constexpr int kRows = kShift + 1;
  using Value = typename S::Value;

  const T *x, *residual, *dy;
  Formula<Compute<T>> formula;
  Selection<S, kMasked> selection;
  Value *z_queue = nullptr, *dy_queue = nullptr;
  mutable int queued = 0;

  // Here and not in the last stage, so that memory works while the formula does.
  DN_INLINE void prefetch(int64_t index) const {
    cpu::prefetch(x, index);
    if (kBackward) cpu::prefetch(dy, index);
    if (residual) cpu::prefetch(residual, index);
  }

  template <class Count>
  DN_INLINE Queued operator()(int64_t index, const Value* k, Count count) const {
    const auto centered = S::load(x + index, count) - k[kCenter];
    if (kBackward) dy_queue[queued] = selection.keep(S::load(dy + index, count), index, count);
    const auto z = residual ? preactivation<S, true>(centered, k, residual, index, count)
                            : preactivation<S, false>(centered, k, residual, index, count);
    z_queue[queued++] = selection.keep(z, index, count);
    return {};
  }

  DN_INLINE void pair(int64_t index, const Value* k0, const Value* k1) const {
    (*this)(index, k0, PairPart<T, 0>{});
    (*this)(index, k1, PairPart<T, 1>{});
  }
};

// Calls stretch(kernel) or, if Kernel::kStaged, stretch(stage) for both of its stages.
template <class Kernel, class Stretch>
DN_INLINE void in_stages(const Kernel& kernel, Stretch stretch) {
  if constexpr (Kernel::kStaged) {
    using Value = typename Kernel::S::Value;
    constexpr int kCapacity = kQueueBytes / kVectorBytes + kMaxBundle;
    Value z[kCapacity], dy[kCapacity];
    auto first = kernel.first_stage();
    first.z_queue = z;
    first.dy_queue = dy;
    stretch(first);
    run_formula(first.formula, z, dy, first.queued);
    stretch(kernel.last_stage(z));
  } else {
    stretch(kernel);
  }
}

}  // namespace dnnl_norm::cpu
