#include "cuda/norm/reduce.cuh"
#include "cuda/norm/small_planes.cuh"
#include "cuda/phases.cuh"

namespace dnnl_norm::gpu {
namespace {

template <class A>
struct GroupCoefficients {
  Affine<A> standardizer;
  A mean_g, mean_g_xhat;  // Of g * weight, and of g * weight * xhat.
};

template <class A>
struct Terms {
  A g, xhat, of_slope;  // The last is the element's term in a learned slope's gradient.
};

DN_DEVICE bool gate_is_open(const NormBackward& args, unsigned numel, unsigned index) {
  const uint64_t tag = read_tag(args.workspace, numel);
  const uint64_t at = args.order.matches(tag) ? index : args.order.position(index, tag);
  return at < numel && args.workspace[at / kOctet] >> at % kOctet & 1;
}

template <class T, class A = Compute<T>>
DN_DEVICE Terms<A> find_terms(const Matrices& matrices, const NormBackward& args, A slope,
                              const Element& element, const Affine<A>& standardizer) {
  using M = ScalarMath<A>;
  const A xhat = args.input ? normalize(load<T>(args.input, element), standardizer) : 0;
  A g = load<T>(args.grad_output, element), of_slope = 0;
  if (is_gated(args.activation)) {
    const bool open = gate_is_open(args, matrices.numel, element.index);
    g = leaks(args.activation) ? gated_gradient<true, M>(g, open, slope)
                               : gated_gradient<false, M>(g, open, slope);
  } else if (needs_argument(args.activation)) {
    const A z = activation_argument<T>(args, element, xhat);
    const A own_slope = load_parameter(args.slopes, element, slope);
    Activations::visit(args.activation, [&](auto act) {
      using Act = decltype(act);
      if constexpr (Act::kLearned) of_slope = Act::template slope_gradient<M>(g, z);
      if constexpr (Act::kNeedsArgument) g = gradient_at<Act, M>(g, z, own_slope);
    });
  }
  return {g, xhat, of_slope};
}

bool needs_means(const NormBackward& args) { return args.grad_input && !args.frozen; }

template <class T, class A = Compute<T>>
__global__ void __launch_bounds__(kThreads)
    group_sums_kernel(const Matrices matrices, const Teams teams, const NormBackward args,
                      const A slope, const bool finds_means, GroupCoefficients<A>* coefficients) {
  Team team(teams);
  const auto group = static_cast<unsigned>(team.group);
  const Affine<A> own = standardizer<A>(args.mean.read(group), args.variance.read(group), args.eps);
  A sum_g = 0, sum_g_xhat = 0;
  team.for_each(finds_means ? matrices.group_elements() : 0, [&](unsigned n) {
    const Element element = matrices.in_group(group, n);
    const Terms<A> terms = find_terms<T>(matrices, args, slope, element, own);
    const A weighted = terms.g * load_parameter<A>(args.weight, element, 1);
    sum_g += weighted, sum_g_xhat = fused(weighted, terms.xhat, sum_g_xhat);
  });
  const double share = 1.0 / matrices.group_elements();
  const double mean_g = team.sum(sum_g) * share, mean_g_xhat = team.sum(sum_g_xhat) * share;
  if (team.leads())
    coefficients[group] = {own, static_cast<A>(mean_g), static_cast<A>(mean_g_xhat)};
}

template <class T, class A = Compute<T>>
__global__ void __launch_bounds__(kThreads)
    element_gradient_kernel(const Matrices matrices, const NormBackward args, const A slope,
                            const GroupCoefficients<A>* coefficients) {
  const unsigned index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= matrices.numel) return;
  const Element element = matrices.at(index);
  const GroupCoefficients<A> k = coefficients[element.group];
  const Terms<A> terms = find_terms<T>(matrices, args, slope, element, k.standardizer);
  if (args.grad_residual) store<T>(args.grad_residual, element, terms.g);
  if (!args.grad_input) return;
  const A weight = load_parameter<A>(args.weight, element, 1);
  const A centered = args.frozen
                         ? terms.g * weight
                         : fused(-terms.xhat, k.mean_g_xhat, fused(terms.g, weight, -k.mean_g));
  store<T>(args.grad_input, element, centered * k.standardizer.scale);
}

// The gradients of a channel's three parameters, or a part of them.
template <class A>
struct ParameterSums {
  using Scalar = A;
  A weight, bias, slope;

  template <class Other>
  DN_DEVICE void add(const ParameterSums<Other>& other) {
    weight += other.weight, bias += other.bias, slope += other.slope;
  }
};

// Writes the gradients that all samples share, or else those that each has of its own.
struct SaveGradients {
  ChannelVector weight, bias, slopes;

  DN_DEVICE void operator()(int64_t channel, const ParameterSums<double>& sums) const {
    if (!weight.sample_stride) weight.write(channel, sums.weight);
    if (!bias.sample_stride) bias.write(channel, sums.bias);
    slopes.write(channel, sums.slope);
  }

  DN_DEVICE void for_sample(int64_t channel, const ParameterSums<double>& sums,
                            int64_t sample) const {
    if (weight.sample_stride) weight.write(channel, sums.weight, sample);
    if (bias.sample_stride) bias.write(channel, sums.bias, sample);
  }
};

// A block takes a strip of whole channels in a batch of samples. Its threads lie along the strip's
// columns, in `slices` rows.
struct Strips {
  unsigned channels, columns, slices, count;
  unsigned batch_samples, batches;

  explicit Strips(const NormBackward& args) {
    constexpr int kRowsEach = 16;
    const Shape& shape = args.shape;
    channels = std::clamp<int64_t>(kWarp / shape.inner, 1, shape.channels);
    columns = channels * shape.inner;
    count = ceil_div(shape.channels, channels);
    slices = kThreads / columns;
    const bool for_each_sample = args.grad_weight.sample_stride || args.grad_bias.sample_stride;
    const int64_t most = for_each_sample ? 1 : ceil_div(kRowsEach * slices, shape.outer);
    batch_samples = std::min(most, shape.samples);
    batches = ceil_div(shape.samples, batch_samples);
    slices = std::min<int64_t>(slices, batch_samples * shape.outer);
  }
};

template <class T, class A = Compute<T>>
__global__ void __launch_bounds__(kThreads)
    parameter_sums_kernel(const Matrices matrices, const Strips strips, const NormBackward args,
                          const A slope, const GroupCoefficients<A>* coefficients,
                          const SaveGradients save, ParameterSums<double>* partials) {
  const unsigned strip = blockIdx.x % strips.count, batch = blockIdx.x / strips.count;
  const unsigned slice = threadIdx.x / strips.columns;
  const unsigned column = strip * strips.columns + threadIdx.x % strips.columns;
  const unsigned batch_rows = strips.batch_samples * matrices.rows, first = batch * batch_rows;
  const unsigned end = first + at_most(matrices.numel / matrices.width - first, batch_rows);
  ParameterSums<A> own{};
  if (slice < strips.slices && column < matrices.width) {
#pragma unroll 1
    for (unsigned row = first + slice; row < end; row += strips.slices) {
      const Element element = matrices.at(row, column);
      const Terms<A> terms =
          find_terms<T>(matrices, args, slope, element, coefficients[element.group].standardizer);
      own.add(ParameterSums<A>{terms.g * terms.xhat, terms.g, terms.of_slope});
    }
  }
  ParameterSums<A>* const staged = shared_memory<ParameterSums<A>>();
  staged[threadIdx.x] = own;
  __syncthreads();

  // The first warp adds up the slices, and then the columns of each channel.
  if (threadIdx.x >= kWarp) return;
  ParameterSums<A> sum{};
#pragma unroll 1
  for (unsigned at = threadIdx.x; at < strips.columns; at += kWarp) {
#pragma unroll 1
    for (unsigned n = 0; n < strips.slices; ++n) sum.add(staged[n * strips.columns + at]);
  }
  const unsigned lanes = at_most(matrices.inner, kWarp), position = threadIdx.x % lanes;
#pragma unroll 1
  for (unsigned distance = 1; distance < lanes; distance *= 2) {
    const ParameterSums<A> other = shuffle_down(sum, distance);
    if (position + distance < lanes) sum.add(other);
  }
  const unsigned channel = strip * strips.channels + threadIdx.x / lanes;
  if (position != 0 || threadIdx.x >= strips.columns || channel >= args.shape.channels) return;
  const ParameterSums<double> total{sum.weight, sum.bias, sum.slope};
  save.for_sample(channel, total, batch);
  if (partials) {
    partials[batch * args.shape.channels + channel] = total;
  } else {
    save(channel, total);
  }
}

template <class T, class A = Compute<T>>
void launch_parameter_sums(const Device& device, const NormBackward& args,
                           const GroupCoefficients<A>* coefficients) {
  const Strips strips(args);
  const SaveGradients save{args.grad_weight, args.grad_bias, args.grad_slopes};
  const Shape partial_shape{strips.batches, args.shape.channels, 1};
  auto* const partials =
      strips.batches > 1 ? device.allocate<ParameterSums<double>>(partial_shape.numel()) : nullptr;
  const int threads = threads_for(strips.slices * strips.columns);
  const Grid grid{int64_t{strips.count} * strips.batches, threads,
                  threads * sizeof(ParameterSums<A>)};
  device.launch("groups' parameter gradients", parameter_sums_kernel<T>, grid, Matrices(args),
                strips, args, static_cast<A>(args.slope), coefficients, save, partials);
  if (partials) merge_partials(device, partials, partial_shape, save);
}

template <class T, class A = Compute<T>>
void launch_backward(const Device& device, const NormBackward& args) {
  const Matrices matrices(args);
  const Teams teams = needs_means(args) ? matrices.teams() : Teams(matrices.all_groups(), 1);
  const A slope = static_cast<A>(args.slope);
  auto* const coefficients = device.allocate<GroupCoefficients<A>>(teams.groups);
  device.launch("groups' gradient sums", group_sums_kernel<T>, teams.grid(), matrices, teams, args,
                slope, needs_means(args), coefficients);
  if (args.grad_weight.data || args.grad_bias.data || args.grad_slopes.data) {
    launch_parameter_sums<T>(device, args, coefficients);
  }
  if (!args.grad_input && !args.grad_residual) return;
  // This comes last, since it may overwrite the incoming gradient.
  device.launch("groups' backward", element_gradient_kernel<T>, matrices.a_thread_each(), matrices,
                args, slope, coefficients);
}

}  // namespace

void backward_on_small_planes(const Device& device, const NormBackward& args) {
  visit_float_type(args.dtype, [&](auto x) { launch_backward<decltype(x)>(device, args); });
}

}  // namespace dnnl_norm::gpu
