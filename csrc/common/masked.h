// The arithmetic of the masked kernels' backward, for host and device.
#pragma once

#include "common/batch_norm.h"

namespace dnnl_norm {

// Deviations are taken in a `unit`, the inverse standard deviation rounded to A. That is one
// product more than without a mask, and in return nothing leaves A's range at extreme scales.

// sum(g * xhat), from sum(g) and sum(g * (x - center) * unit).
template <class A>
DN_INLINE double sum_with_xhat(double sum, double scaled_sum, double mean, double invstd) {
  const double unit = static_cast<A>(invstd);
  return unit == 0 ? 0 : normalized_sum<A>(sum, scaled_sum, mean, invstd, unit);
}

// grad_input = scale * (g + (x - center) * unit * along + offset).
template <class A>
struct Projection {
  A along, offset;
};

template <class A>
DN_INLINE Projection<A> make_projection(double mean, double invstd, double mean_g,
                                        double mean_g_xhat) {
  const double offset = (mean - static_cast<A>(mean)) * invstd * mean_g_xhat - mean_g;
  return {static_cast<A>(-mean_g_xhat), static_cast<A>(offset)};
}

// A mask may leave nothing to average, and the average is then 0.
DN_INLINE double average(double sum, double count) { return sum / (count < 1 ? 1 : count); }

}  // namespace dnnl_norm
