#include "cpu/norm/small_planes/columns.h"

#include "cpu/norm/channels.h"

namespace dnnl_norm::cpu::small_planes {
namespace {

// Calls visit(span) with a constant, and returns true, if so short a span is best left to loops
// that the compiler vectorizes across spans.
template <class Visit>
DN_INLINE bool visit_short_span(int64_t span, Visit visit) {
  if (span == 1) return visit(std::integral_constant<int, 1>{}), true;
  if (span == 2) return visit(std::integral_constant<int, 2>{}), true;
  if (span == 4) return visit(std::integral_constant<int, 4>{}), true;
  return false;
}

}  // namespace

template <class A>
void sum_spans(const A* __restrict columns, int64_t span, int64_t count, double* __restrict sums) {
  using S = Simd<A>;
  const auto sum_short = [&](auto length) DN_LAMBDA {
    for (int64_t n = 0; n < count; ++n) {
      double sum = columns[n * length];
#pragma GCC unroll 4
      for (int at = 1; at < decltype(length)::value; ++at) sum += columns[n * length + at];
      sums[n] = sum;
    }
  };
  if (visit_short_span(span, sum_short)) return;
  const int64_t whole = (span - 1) & -S::kLanes;
  const auto last_lanes = S::first_lanes(static_cast<int>(span - whole));
  for (int64_t n = 0; n < count; ++n, columns += span) {
    auto part = S::select(last_lanes, S::load(columns + whole), S::broadcast(0));
    double sum = 0;
    for (int64_t at = 0; at < whole;) {
      part += S::load(columns + at);
      if ((at += S::kLanes) % kLongestSum<A> == 0) sum += S::total(part), part = S::broadcast(0);
    }
    sums[n] = sum + S::total(part);
  }
}

template <class From, class A>
void fill_spans(const From* __restrict values, double factor, int64_t span, int64_t count,
                A* __restrict columns) {
  using S = Simd<A>;
  const auto value = [&](int64_t n) DN_LAMBDA {  // pack() needs NaNs without a payload.
    const A rounded = static_cast<A>(values[n] * static_cast<From>(factor));
    return rounded == rounded ? rounded : std::numeric_limits<A>::quiet_NaN();
  };
  const auto fill_short = [&](auto length) DN_LAMBDA {
    for (int64_t n = 0; n < count; ++n) {
      const A own = value(n);
#pragma GCC unroll 4
      for (int at = 0; at < decltype(length)::value; ++at) columns[n * length + at] = own;
    }
  };
  if (!visit_short_span(span, fill_short)) {
    for (int64_t n = 0; n < count; ++n) {  // Each span overwrites the excess of the one before.
      const auto own = S::broadcast(value(n));
      for (int64_t at = 0; at < span; at += S::kLanes) S::store(columns + n * span + at, own);
    }
  }
  S::store(columns + count * span, S::broadcast(0));
}

template <class A>
Coefficients<A>::Coefficients(const Tiling& tiling, Arena& arena) {
  for (A** array : {&center, &invstd, &offset, &weight, &bias, &slope}) {
    *array = arena.take<A>(tiling.most_columns());
  }
  mean = arena.take<double>(tiling.most_groups());
  variance = arena.take<double>(tiling.most_groups());
  values_ = arena.take<double>(tiling.most_groups() * std::max<int64_t>(tiling.group_size, 2));
}

template <class A>
void Coefficients<A>::load_parameters(const Tiling& tiling, const NormProblem& problem,
                                      const Job& job, bool wants_bias) const {
  const Range samples = tiling.first_samples(job), channels = tiling.channels(job);
  const auto load = [&](const ChannelVector& from, double if_absent, A* columns) {
    constexpr DType kOwnType = std::is_same_v<A, float> ? DType::kFloat32 : DType::kFloat64;
    if (from.data && from.dtype == kOwnType && from.stride == 1 && samples.size() == 1) {
      const A* const values = static_cast<const A*>(of_sample(from, samples.begin).data);
      return fill_spans(values + channels.begin, 1, tiling.channel_entries(), channels.size(),
                        columns);
    }
    for (int64_t n = 0; n < samples.size(); ++n) {
      load_channels(of_sample(from, samples.begin + n), channels, values_ + n * channels.size(),
                    if_absent);
    }
    fill_spans(values_, 1, tiling.channel_entries(), samples.size() * channels.size(), columns);
  };
  load(problem.weight, 1, weight);
  if (wants_bias) load(problem.bias, 0, bias);
  if (problem.slopes.data) load(problem.slopes, 0, slope);
}

template <class A>
void Coefficients<A>::load_moments(const NormProblem& problem, const Tile& tile) const {
  load_channels(problem.mean, tile.groups, mean);
  load_channels(problem.variance, tile.groups, variance);
}

template <class A>
void Coefficients<A>::spread_moments(const Tiling& tiling, const Tile& tile, double eps) const {
  const int64_t count = tile.groups.size();
  double* __restrict const scales = values_, * __restrict const shifts = values_ + count;
  for (int64_t n = 0; n < count; ++n) {
    const auto affine = make_affine<A>(mean[n], inverse_std(variance[n], eps), 1, 0);
    scales[n] = affine.scale, shifts[n] = affine.shift;
  }
  const int64_t span = tiling.group_entries();
  fill_spans(mean, 1, span, count, center);
  fill_spans(scales, 1, span, count, invstd);
  fill_spans(shifts, 1, span, count, offset);
}

template void sum_spans(const float*, int64_t, int64_t, double*);
template void sum_spans(const double*, int64_t, int64_t, double*);
template void fill_spans(const double*, double, int64_t, int64_t, float*);
template void fill_spans(const double*, double, int64_t, int64_t, double*);
template class Coefficients<float>;
template class Coefficients<double>;

}  // namespace dnnl_norm::cpu::small_planes
