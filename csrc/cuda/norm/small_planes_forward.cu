#include "cuda/norm/plan.h"
#include "cuda/norm/small_planes.cuh"
#include "cuda/phases.cuh"

namespace dnnl_norm::gpu {
namespace {

struct GroupMoments {
  double mean, variance;
};

// For where sums in float have overflowed or cancelled. One thread takes the group again, in
// double.
template <class T>
DN_DEVICE GroupMoments find_moments_slowly(const Matrices& matrices, const void* x,
                                           unsigned group) {
  const unsigned count = matrices.group_elements();
  const auto value = [&](unsigned n) { return double{load<T>(x, matrices.in_group(group, n))}; };
  double sum = 0, squares = 0;
#pragma unroll 1
  for (unsigned n = 0; n < count; ++n) sum += value(n);
  const double mean = sum / count;
#pragma unroll 1
  for (unsigned n = 0; n < count; ++n) squares += (value(n) - mean) * (value(n) - mean);
  return {mean, squares / count};
}

// The first pass finds the mean roughly. The second sums the deviations from that, which also tell
// by how much it was off. Only the team's leader is sure to get the result.
template <class T, class A = Compute<T>>
DN_DEVICE GroupMoments find_moments(const Matrices& matrices, const void* x, Team& team) {
  const unsigned count = matrices.group_elements(), group = static_cast<unsigned>(team.group);
  const auto value = [&](unsigned n) { return load<T>(x, matrices.in_group(group, n)); };
  const double share = 1.0 / count;
  const A first = value(0);
  A sum = 0, squares = 0;
  team.for_each(count, [&](unsigned n) { sum += value(n) - first; });
  const A pivot = static_cast<A>(first + team.sum(sum) * share);
  sum = 0;
  team.for_each(count, [&](unsigned n) {
    const A deviation = value(n) - pivot;
    sum += deviation, squares = fused(deviation, deviation, squares);
  });
  const double offset = team.sum(sum) * share;
  const double variance = team.sum(squares) * share - offset * offset;
  const bool is_sound = offset * offset <= 12 * variance && variance < HUGE_VAL;
  if (is_sound || !team.leads()) return {pivot + offset, variance};
  return find_moments_slowly<T>(matrices, x, group);
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    group_moments_kernel(const Matrices matrices, const Teams teams, const NormForward args,
                         Affine<Compute<T>>* standardizers) {
  Team team(teams);
  const auto [mean, variance] =
      args.mean.data ? GroupMoments{args.mean.read(team.group), args.variance.read(team.group)}
                     : find_moments<T>(matrices, args.input, team);
  if (!team.leads()) return;
  standardizers[team.group] = standardizer<Compute<T>>(mean, variance, args.eps);
  if (args.stats) args.stats[team.group] = mean, args.stats[teams.groups + team.group] = variance;
}

template <class T, class A = Compute<T>>
__global__ void __launch_bounds__(kThreads)
    element_output_kernel(const Matrices matrices, const NormForward args, const A slope,
                          const Affine<A>* standardizers) {
  using M = ScalarMath<A>;
  const unsigned index = blockIdx.x * kThreads + threadIdx.x;
  unsigned bits = 0;
  if (index < matrices.numel) {
    const Element element = matrices.at(index);
    const A xhat = normalize(load<T>(args.input, element), standardizers[element.group]);
    A z = activation_argument<T>(args, element, xhat);
    const A own_slope = load_parameter(args.slopes, element, slope);
    Activations::visit(args.activation, [&](auto act) {
      using Act = decltype(act);
      if constexpr (Act::kGated) bits = Act::template gate<M>(z);
      z = Act::template value<M>(z, own_slope);
    });
    store<T>(args.output, element, z);
  }
  if (!args.workspace) return;
#pragma unroll
  for (int distance = 1; distance < kOctet; distance *= 2) {
    bits |= __shfl_down_sync(kWholeWarp, bits, distance) << distance;
  }
  if (index < matrices.numel && index % kOctet == 0) {
    args.workspace[index / kOctet] = static_cast<uint8_t>(bits);
  }
  if (index < kTagBytes) {
    args.workspace[ceil_div(matrices.numel, 8) + index] =
        static_cast<uint8_t>(args.order_tag >> 8 * index);
  }
}

template <class T, class A = Compute<T>>
void launch_forward(const Device& device, const NormForward& args) {
  const Matrices matrices(args);
  const Teams teams = args.mean.data ? Teams(matrices.all_groups(), 1) : matrices.teams();
  Affine<A>* const standardizers = device.allocate<Affine<A>>(teams.groups);
  device.launch("groups' statistics", group_moments_kernel<T>, teams.grid(), matrices, teams, args,
                standardizers);
  if (!args.output) return;
  device.launch("groups' forward", element_output_kernel<T>, matrices.a_thread_each(), matrices,
                args, static_cast<A>(args.slope), standardizers);
}

}  // namespace

bool has_small_planes(const NormProblem& problem) {
  constexpr int64_t kLargestPlane = 64, kLargestGroup = 8192;
  const int64_t plane = problem.shape.per_channel();
  return problem.group_size && plane <= kLargestPlane &&
         plane * problem.group_size <= kLargestGroup && problem.shape.numel() <= INT_MAX;
}

void forward_on_small_planes(const Device& device, const NormForward& args) {
  visit_float_type(args.dtype, [&](auto x) { launch_forward<decltype(x)>(device, args); });
}

}  // namespace dnnl_norm::gpu
