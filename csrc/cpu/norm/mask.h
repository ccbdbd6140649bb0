// How the loops leave out the positions that do not count.
#pragma once

#include "common/mask.h"
#include "cpu/norm/workspace.h"
#include "cpu/simd/simd.h"

namespace dnnl_norm::cpu {

// The problem's `mask_bits`, or null without a mask.
const uint8_t* spread_mask(Context& context, const NormProblem& problem);

// How many values each channel has.
double count_positions(const NormProblem& problem);

// Where the first channel has a position that counts: this one, or else the next such.
int64_t counted_element(const NormProblem& problem, int64_t position);

// What a loop knows of the mask when it is compiled.
enum class Masked { kNo, kYes, kMaybe };

template <class S, Masked kMasked>
struct Selection {
  const uint8_t* bits;

  DN_INLINE void prefetch(int64_t index) const {
    if (kMasked == Masked::kYes) cpu::prefetch(bits, index >> 3);
  }

  // Zero in the lanes that do not count, whatever they held.
  template <class Count>
  DN_INLINE typename S::Value keep(typename S::Value values, int64_t index, Count count) const {
    if (kMasked == Masked::kNo || (kMasked == Masked::kMaybe && !bits)) return values;
    return S::select(S::from_bits(read_bits(bits, index), count), values, S::broadcast(0));
  }
};

// Calls visit(std::integral_constant<Masked, kYes or kNo>{}).
template <class Visit>
void visit_masked(const NormProblem& problem, Visit visit) {
  problem.mask ? visit(std::integral_constant<Masked, Masked::kYes>{})
               : visit(std::integral_constant<Masked, Masked::kNo>{});
}

}  // namespace dnnl_norm::cpu
