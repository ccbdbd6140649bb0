// How GroupNorm and InstanceNorm pool their sums, for host and device.
//
// A cell is one channel of one sample. The phases treat each cell as they treat a channel of
// BatchNorm's, and between two of them the sums of a group of neighbouring cells are pooled.
#pragma once

#include "common/norm.h"

namespace dnnl_norm {

// The threads that work on one group together. On the CPU that is one, and cuda/norm/team.cuh has
// the GPU's form.
struct OneThread {
  // Calls visit(n) for this thread's share of the numbers below `count`.
  template <class Visit>
  DN_INLINE void for_each(int64_t count, Visit visit) const {
    for (int64_t n = 0; n < count; ++n) visit(n);
  }

  // Gives every thread the sum of all threads' values.
  DN_INLINE double sum(double value) const { return value; }
};

// A table of doubles for the cells of some whole samples. Its groups are numbered from 0. The
// kernel library fills in the parameters, and takes their gradients from the sums.
class Cells {
 public:
  enum Row { kMean, kVariance, kWeight, kBias, kSlope, kG, kGXhat, kGSlope, kMeanG, kMeanGXhat };
  static constexpr int kForwardRows = kSlope + 1, kBackwardRows = kMeanGXhat + 1;

  // `stats` may be null. It receives the means, then the variances, of all of `whole`'s groups.
  Cells(const NormProblem& whole, int64_t first_sample, int64_t samples, double* table,
        double* stats = nullptr)
      : shape_{whole.shape.outer, whole.shape.channels, whole.shape.inner, samples},
        group_size_(whole.group_size),
        first_group_(first_sample * shape_.channels / group_size_),
        all_groups_(whole.shape.cells() / group_size_),
        table_(table),
        stats_(stats) {}

  DN_INLINE int64_t groups() const { return shape_.cells() / group_size_; }
  DN_INLINE double* row(Row index) const { return table_ + index * shape_.cells(); }
  ChannelVector vector(Row index) const { return {row(index), 1, DType::kFloat64}; }

  // The problem that the phases get. Its full-size tensors are still those of `whole`.
  NormForward for_phases(NormForward whole) const {
    read_from_table(whole);
    whole.stats = nullptr;
    return whole;
  }

  NormBackward for_phases(NormBackward whole) const {
    read_from_table(whole);
    if (!whole.needs_sums()) return whole;
    whole.grad_bias = vector(kG), whole.grad_weight = vector(kGXhat);
    if (whole.grad_slopes.data) whole.grad_slopes = vector(kGSlope);
    if (whole.grad_input && !whole.frozen) whole.grad_means = row(kMeanG);
    return whole;
  }

  // Gives a group's cells the statistics that came with the call.
  template <class Team>
  DN_INLINE void take_moments(Team&& team, const NormProblem& whole, int64_t group) const {
    const int64_t at = first_group_ + group;
    set_moments(team, group, whole.mean.read(at), whole.variance.read(at));
  }

  // Replaces each cell's own moments by its group's.
  template <class Team>
  DN_INLINE void pool_moments(Team&& team, int64_t group) const {
    const double* const means = row(kMean) + group * group_size_;
    const double* const variances = row(kVariance) + group * group_size_;
    // The sums are taken around one of the means, so that a large one costs no accuracy.
    const double share = 1.0 / group_size_, pivot = means[0];
    double offset = 0, variance = 0;
    team.for_each(group_size_, [&](int64_t n) { offset += n ? (means[n] - pivot) * share : 0; });
    offset = team.sum(offset);
    team.for_each(group_size_, [&](int64_t n) {
      const double deviation = means[n] - pivot - offset;
      variance += (variances[n] + deviation * deviation) * share;
    });
    set_moments(team, group, pivot + offset, team.sum(variance));
  }

  // Finds the group's means of g * weight and of g * weight * xhat. The cells' weights differ, so
  // they have to go into the means.
  template <class Team>
  DN_INLINE void pool_gradient_sums(Team&& team, int64_t group) const {
    const int64_t first = group * group_size_;
    const double share = 1.0 / (group_size_ * shape_.per_channel());
    double g = 0, g_xhat = 0;
    team.for_each(group_size_, [&](int64_t n) {
      g += row(kWeight)[first + n] * row(kG)[first + n];
      g_xhat += row(kWeight)[first + n] * row(kGXhat)[first + n];
    });
    g = team.sum(g) * share, g_xhat = team.sum(g_xhat) * share;
    team.for_each(group_size_, [&](int64_t n) {
      row(kMeanG)[first + n] = g, row(kMeanGXhat)[first + n] = g_xhat;
    });
  }

 private:
  void read_from_table(NormProblem& problem) const {
    // Planes of several samples lie just as more channels would.
    problem.shape = shape_.outer == 1 ? Shape{1, shape_.cells(), shape_.inner} : shape_;
    problem.weight = vector(kWeight);
    if (problem.bias.data) problem.bias = vector(kBias);
    if (problem.slopes.data) problem.slopes = vector(kSlope);
    if (problem.mean.data) problem.mean = vector(kMean), problem.variance = vector(kVariance);
  }

  template <class Team>
  DN_INLINE void set_moments(Team& team, int64_t group, double mean, double variance) const {
    team.for_each(group_size_, [&](int64_t n) {
      const int64_t cell = group * group_size_ + n;
      row(kMean)[cell] = mean, row(kVariance)[cell] = variance;
      if (n || !stats_) return;
      stats_[first_group_ + group] = mean, stats_[all_groups_ + first_group_ + group] = variance;
    });
  }

  Shape shape_;
  int64_t group_size_, first_group_, all_groups_;
  double *table_, *stats_;
};

}  // namespace dnnl_norm
