// The norms' kernel arguments and per-channel arithmetic, for host and device.
#pragma once

#include <cfloat>
#include <cmath>

#include "common/activation.h"
#include "common/dtype.h"
#include "common/workspace.h"

namespace dnnl_norm {

// A dense tensor, as (samples, outer, channels, inner) in memory. It is never empty. `inner == 1`
// is channels-last. BatchNorm's whole batch is one sample.
struct Shape {
  int64_t outer, channels, inner, samples = 1;

  DN_INLINE int64_t per_channel() const { return outer * inner; }
  DN_INLINE int64_t per_sample() const { return outer * channels * inner; }
  DN_INLINE int64_t cells() const { return samples * channels; }
  DN_INLINE int64_t numel() const { return samples * per_sample(); }

  DN_INLINE int64_t cell_of(int64_t index) const {
    return index / per_sample() * channels + index / inner % channels;
  }
};

// Several samples are either planar or channels-last. See Backend::needs_aligned_samples.
inline constexpr int64_t kSampleAlignment = 16;

// One value per channel, in any floating-point type. It is absent if `data` is null.
struct ChannelVector {
  void* data = nullptr;
  int64_t stride = 1;
  DType dtype = DType::kFloat32;
  int64_t sample_stride = 0;  // With groups, each sample may have values of its own.

  DN_INLINE double read(int64_t channel, int64_t sample = 0) const {
    const int64_t at = channel * stride + sample * sample_stride;
    if (dtype == DType::kFloat64) return static_cast<const double*>(data)[at];
    if (dtype == DType::kFloat32) return static_cast<const float*>(data)[at];
    const uint16_t bits = static_cast<const uint16_t*>(data)[at];
    return dtype == DType::kFloat16 ? widen(Float16{bits}) : widen(BFloat16{bits});
  }

  // Does nothing if it is absent.
  DN_INLINE void write(int64_t channel, double value, int64_t sample = 0) const {
    if (!data) return;
    const int64_t at = channel * stride + sample * sample_stride;
    const float single = static_cast<float>(value);
    if (dtype == DType::kFloat64) {
      static_cast<double*>(data)[at] = value;
    } else if (dtype == DType::kFloat32) {
      static_cast<float*>(data)[at] = single;
    } else {
      static_cast<uint16_t*>(data)[at] =
          dtype == DType::kFloat16 ? narrow<Float16>(single).bits : narrow<BFloat16>(single).bits;
    }
  }
};

// A layer's count of batches. It is absent if `data` is null.
struct Counter {
  int64_t* data = nullptr;
  bool cumulative = false;  // The running statistics weigh all batches alike.

  // The weight of the batch that is about to be counted.
  DN_INLINE double momentum(double given) const {
    return cumulative ? 1 / (static_cast<double>(*data) + 1) : given;
  }

  DN_INLINE void advance() const {
    if (data) ++*reinterpret_cast<uint64_t*>(data);
  }
};

// A mask or a rank may leave fewer than two values. Their average is then 0 or the one value, and
// they have no variance to track. An empty batch is counted, as it is by stock.
DN_INLINE double divisor(double count) { return count < 1 ? 1 : count; }
DN_INLINE bool updates_running(double count) { return count > 1; }
DN_INLINE bool is_counted(double count) { return count >= 0 && count != 1; }

// What forward and backward share. All full-size tensors have one dtype and one layout, and may
// start at any multiple of their element size.
struct NormProblem : Epilogue<const void*, ChannelVector> {
  Shape shape;
  DType dtype;
  double eps;
  const void* input;
  ChannelVector weight, bias;    // If absent: 1 and 0.
  ChannelVector mean, variance;  // The variance is biased.
  // May be null. A byte for each of `outer` by `inner` positions: those with 0 do not count, and
  // their results are 0. It comes with no int8.
  const uint8_t* mask;
  const uint8_t* mask_bits;  // The kernel library makes these of it. See common/mask.h.
  // 0 for BatchNorm. Otherwise so many neighbouring channels of a sample share their statistics,
  // which then come for each such group. It goes with no int8, mask, running statistics or ranks.
  int64_t group_size;
};

// Runs the stats phase if `mean` and `variance` are absent, then the apply phase if there is an
// `output`. Given the values that the stats phase saved, apply alone yields the same bits.
// int8 comes only with given statistics, no workspace, and an activation that takes it.
struct NormForward : NormProblem {
  void* output;        // May be null, and may be `input` or `residual`.
  uint8_t* workspace;  // May be null. Only with a gated activation.
  uint64_t order_tag;  // For the workspace.
  double* stats;       // May be null. Receives the means, then the variances, computed or given.
  ChannelVector running_mean, running_variance;  // If present, the stats phase updates them.
  double momentum;
  Counter counter;  // Only with the stats phase and an `output`.
  double* count;    // May be null. The stats phase writes how many values a channel has.
};

// With g the gradient at the activation's argument and xhat the normalized input, the gradient
// sums phase finds sum(g) = grad_bias and sum(g * xhat) = grad_weight for each channel, and the
// gradient input phase writes grad_input and grad_residual = g. Each output may be absent.
// `input` may be null when frozen, with no grad_weight and no activation that needs its argument.
struct NormBackward : NormProblem {
  const void* grad_output;
  const uint8_t* workspace;  // With a gated activation. Its bits may be in any order.
  AxisOrder order;           // Of the full-size tensors, if there is a workspace.
  bool frozen;               // The statistics are constants.
  const double* grad_means;  // May be null. Means of g, then of g * xhat, to use for grad_input.
  void* grad_input;          // May be `grad_output`.
  void* grad_residual;
  ChannelVector grad_weight, grad_bias, grad_slopes;
  ChannelVector shared_grad_weight, shared_grad_bias;  // Second copies, for the other ranks.
  // If there is a count of all ranks' values in a channel, `grad_means` holds sums, for each rank.
  const double* count;
  int64_t ranks;

  // Entry `at` of the means. The ranks are added in order, so that all get the same bits.
  DN_INLINE double grad_mean(int64_t at) const {
    double total = grad_means[at];
    if (!count) return total;
    for (int64_t rank = 1; rank < ranks; ++rank)
      total += grad_means[rank * 2 * shape.channels + at];
    return total / divisor(*count);
  }

  // The weight that the means lack. A group's are already weighted.
  DN_INLINE double weight_of_means(double weight) const { return group_size ? 1 : weight; }

  DN_INLINE bool needs_sums() const {
    return grad_weight.data || grad_bias.data || grad_slopes.data || shared_grad_bias.data ||
           (grad_input && !frozen && !grad_means);
  }
};

DN_INLINE double inverse_std(double variance, double eps) { return 1 / sqrt(variance + eps); }

DN_INLINE double unbiased(double variance, double count) {
  return variance * (count / (count - 1));
}

DN_INLINE double moving_average(double running, double batch, double momentum) {
  return (1 - momentum) * running + momentum * batch;
}

// z = (x - center) * scale + shift. `center` is the mean rounded to A, and `shift` makes up for
// that rounding, so a large mean costs no accuracy.
template <class A>
struct Affine {
  A center, scale, shift;
};

template <class A>
DN_INLINE Affine<A> make_affine(double mean, double invstd, double weight, double bias) {
  const A center = static_cast<A>(mean);
  const double scale = weight * invstd;
  const double remainder = mean - center == mean - center ? mean - center : 0;  // An infinite mean.
  return {center, static_cast<A>(scale), static_cast<A>(bias - remainder * scale)};
}

// sum(g * xhat), from sum(g) and sum(g * (x - center) * unit).
template <class A>
DN_INLINE double normalized_sum(double sum, double centered_sum, double mean, double invstd,
                                double unit = 1) {
  return (centered_sum - (mean - static_cast<A>(mean)) * unit * sum) * (invstd / unit);
}

template <class A>
DN_INLINE bool is_normal(double x) {
  constexpr bool kFloat = std::is_same_v<A, float>;
  return (fabs(x) >= (kFloat ? FLT_MIN : DBL_MIN)) & (fabs(x) <= (kFloat ? FLT_MAX : DBL_MAX));
}

// grad_input = g * scale + (x - center) * centered_scale + offset.
//
// At extreme scales the middle term fits in A while its coefficient does not. It is then deferred:
// the usual pass leaves it out, and a slow one adds deferred_term() afterwards.
template <class A>
struct Correction {
  A centered_scale, offset;
};

template <class A>
DN_INLINE bool defers_term(double invstd, double weight, double mean_g_xhat) {
  const double scale = weight * invstd;
  const bool term_fits = is_normal<A>(scale * mean_g_xhat);
  return term_fits & !is_normal<A>(scale * invstd * mean_g_xhat);
}

DN_INLINE double deferred_term(double x, double mean, double invstd, double weight,
                               double mean_g_xhat) {
  return (mean - x) * invstd * (weight * invstd * mean_g_xhat);
}

template <class A>
DN_INLINE Correction<A> make_correction(double mean, double invstd, double weight, double mean_g,
                                        double mean_g_xhat) {
  const double scale = weight * invstd;
  const double centered_scale =
      defers_term<A>(invstd, weight, mean_g_xhat) ? 0 : -scale * invstd * mean_g_xhat;
  const double offset = -scale * mean_g - centered_scale * (mean - static_cast<A>(mean));
  return {static_cast<A>(centered_scale), static_cast<A>(offset)};
}

}  // namespace dnnl_norm
