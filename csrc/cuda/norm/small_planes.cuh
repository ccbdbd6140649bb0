// GroupNorm and InstanceNorm where a channel has few values in each sample.
//
// The usual phases give each cell a block or a column of its own, so on small planes most threads
// would be idle, and the table of cells would outgrow the tensor. Here a team of threads reduces
// each group, and a second kernel gives every element a thread:
//
//   xhat = (x - mean) * invstd
//   y    = activation(xhat * weight + bias + residual)
//   dx   = (g * weight - mean(g * weight) - xhat * mean(g * weight * xhat)) * invstd
//
// g is the gradient at the activation's argument, and the means are over a group. Indices have 32
// bits, since the GPU divides those much faster.
#pragma once

#include "cuda/norm/channel.cuh"
#include "cuda/norm/team.cuh"

namespace dnnl_norm::gpu {

struct Element {
  unsigned index, sample, channel, group;
};

// A sample is a matrix: one long row if it is planar, or a row for each position if it is
// channels-last. Either way a group is a span of neighbouring columns.
struct Matrices {
  unsigned numel, rows, width, inner, span;
  unsigned groups;  // In a sample.

  explicit Matrices(const NormProblem& problem)
      : numel(problem.shape.numel()),
        rows(problem.shape.outer),
        width(problem.shape.channels * problem.shape.inner),
        inner(problem.shape.inner),
        span(problem.group_size * inner),
        groups(width / span) {}

  DN_INLINE unsigned group_elements() const { return rows * span; }
  DN_INLINE unsigned all_groups() const { return numel / group_elements(); }

  Teams teams() const {
    constexpr int kElementsEach = 4;
    return {all_groups(), ceil_div(group_elements(), kElementsEach)};
  }

  Grid a_thread_each() const { return {ceil_div(numel, kThreads), kThreads}; }

  // `row` counts through all samples.
  DN_DEVICE Element at(unsigned row, unsigned column) const {
    const unsigned sample = row / rows;
    return {row * width + column, sample, column / inner, sample * groups + column / span};
  }

  DN_DEVICE Element at(unsigned index) const { return at(index / width, index % width); }

  // A group's element number `n`.
  DN_DEVICE Element in_group(unsigned group, unsigned n) const {
    const unsigned sample = group / groups, column = group % groups * span + n % span;
    return {(sample * rows + n / span) * width + column, sample, column / inner, group};
  }
};

template <class T>
DN_DEVICE Compute<T> load(const void* tensor, const Element& element) {
  return to_compute(static_cast<const T*>(tensor)[element.index]);
}

template <class T>
DN_DEVICE void store(void* tensor, const Element& element, Compute<T> value) {
  static_cast<T*>(tensor)[element.index] = from_compute<T>(value);
}

// Unlike ChannelVector::read, this does not go through double, which most GPUs are slow at.
template <class A>
DN_DEVICE A load_parameter(const ChannelVector& vector, const Element& element, A if_absent) {
  if (!vector.data) return if_absent;
  const int64_t at = element.channel * vector.stride + element.sample * vector.sample_stride;
  if (vector.dtype == DType::kFloat32) return static_cast<const float*>(vector.data)[at];
  if (vector.dtype == DType::kFloat64)
    return static_cast<A>(static_cast<const double*>(vector.data)[at]);
  const uint16_t bits = static_cast<const uint16_t*>(vector.data)[at];
  return vector.dtype == DType::kFloat16 ? to_compute(Float16{bits}) : to_compute(BFloat16{bits});
}

// What turns a group's elements into xhat.
template <class A>
DN_DEVICE Affine<A> standardizer(double mean, double variance, double eps) {
  return make_affine<A>(mean, inverse_std(variance, eps), 1, 0);
}

template <class T, class A = Compute<T>>
DN_DEVICE A activation_argument(const NormProblem& args, const Element& element, A xhat) {
  const A z = fused(xhat, load_parameter<A>(args.weight, element, 1),
                    load_parameter<A>(args.bias, element, 0));
  return args.residual ? z + load<T>(args.residual, element) : z;
}

}  // namespace dnnl_norm::gpu
