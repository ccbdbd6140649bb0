// The normalization itself, which forward applies and backward rebuilds.
#pragma once

#include "cpu/norm/channels.h"
#include "cpu/simd/simd.h"

namespace dnnl_norm::cpu {

// The rows of a coefficient table. Forward has the first four. A loop loads only those it uses.
enum Row { kCenter, kScale, kShift, kSlope, kCenteredScale, kOffset };

// Fills those for a block of channels. Only a learned activation has slopes.
template <class A>
void set_affine(const Table<A>& table, const NormProblem& problem, Range channels,
                const double* mean, const double* variance) {
  Block<double> weight, bias;
  Block<A> center, scale, shift;
  load_channels(problem.weight, channels, weight, 1);
  load_channels(problem.bias, channels, bias);
  for (int64_t c = 0; c < channels.size(); ++c) {
    const auto affine =
        make_affine<A>(mean[c], inverse_std(variance[c], problem.eps), weight[c], bias[c]);
    center[c] = affine.center;
    scale[c] = affine.scale;
    shift[c] = affine.shift;
  }
  table.set(kCenter, channels, center);
  table.set(kScale, channels, scale);
  table.set(kShift, channels, shift);
  if (!problem.slopes.data) return;
  Block<double> slopes;
  load_channels(problem.slopes, channels, slopes);
  std::copy_n(slopes, channels.size(), scale);
  table.set(kSlope, channels, scale);
}

// The activation's argument, from x - center.
template <class S, bool kResidual, class T, class Count>
DN_INLINE typename S::Value preactivation(typename S::Value centered, const typename S::Value* k,
                                          const T* residual, int64_t index, Count count) {
  const auto z = S::fma(centered, k[kScale], k[kShift]);
  return kResidual ? z + S::load(residual + index, count) : z;
}

}  // namespace dnnl_norm::cpu
