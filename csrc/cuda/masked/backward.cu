// Masked BatchNorm's gradient sums and gradient input phases.
#include "common/masked.h"
#include "cuda/masked/walk.cuh"
#include "cuda/phases.cuh"

namespace dnnl_norm::gpu::masked {
namespace {

// Loads x, and finds g, the gradient at the activation's argument.
template <class T, class A>
DN_DEVICE void find_gradients(const Spots& spots, const BatchNormBackward& args,
                              const Affine<A>& affine, A (&x)[kCount], A (&g)[kCount]) {
  using M = ScalarMath<A>;
  spots.load<T>(args.input, x);
  spots.load<T>(args.grad_output, g);
  if (args.activation == kIdentity) return;
  A z[kCount];
  find_arguments<T>(spots, x, args.residual, affine, z);
  const A slope = static_cast<A>(args.slope);
  Activations::visit(args.activation, [&](auto act) {
    using Act = decltype(act);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (Act::kGated) {
        g[i] = gated_gradient<Act::kLeaks, M>(g[i], Act::template gate<M>(z[i]), slope);
      } else if constexpr (Act::kSmooth) {
        g[i] = Act::template gradient<M>(g[i], z[i]);
      }
    }
  });
}

// Of 1, of g, and of g * (x - center) * unit.
struct CountedSums {
  using Scalar = double;
  double count, plain, centered;

  DN_DEVICE void add(const CountedSums& other) {
    count += other.count, plain += other.plain, centered += other.centered;
  }
};

template <class T, class A = Compute<T>>
__global__ void __launch_bounds__(kThreads)
    masked_sums_kernel(const Tiling tiling, const BatchNormBackward args, CountedSums* partials) {
  Walk walk(tiling);
  const Channel channel(args, walk.channel);
  const Affine<A> affine = channel.affine<A>();
  const A unit = static_cast<A>(channel.invstd);
  A count = 0, plain = 0, centered = 0;
  for (int pass = 0; pass < tiling.passes; pass += kCount) {
    const Spots spots = walk.next();
    A x[kCount], g[kCount];
    find_gradients<T>(spots, args, affine, x, g);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (!spots.counts[i]) continue;
      count += 1, plain += g[i];
      centered = fused(g[i], (x[i] - affine.center) * unit, centered);
    }
  }
  walk.submit(CountedSums{count, plain, centered}, partials);
}

template <class A>
struct SaveMaskedSums {
  BatchNormBackward args;
  double* grad_means;

  DN_DEVICE void operator()(int64_t index, const CountedSums& sums) const {
    const Channel c(args, index);
    const double normalized = sum_with_xhat<A>(sums.plain, sums.centered, c.mean, c.invstd);
    write_channel(args.grad_bias, index, sums.plain);
    write_channel(args.shared_grad_bias, index, sums.plain);
    write_channel(args.grad_weight, index, normalized);
    write_channel(args.shared_grad_weight, index, normalized);
    if (!grad_means) return;
    grad_means[index] = average(sums.plain, sums.count);
    grad_means[args.shape.channels + index] = average(normalized, sums.count);
  }
};

template <class T, class A = Compute<T>>
__global__ void __launch_bounds__(kThreads)
    masked_input_kernel(const Tiling tiling, const BatchNormBackward args) {
  Walk walk(tiling);
  const Channel c(args, walk.channel);
  const Affine<A> affine = c.affine<A>();
  const bool projects = !args.frozen && args.grad_input;
  const A unit = static_cast<A>(c.invstd);
  Projection<A> p{};
  if (projects) {
    p = make_projection<A>(c.mean, c.invstd, args.grad_mean(walk.channel),
                           args.grad_mean(args.shape.channels + walk.channel));
  }
  for (int pass = 0; pass < tiling.passes; pass += kCount) {
    const Spots spots = walk.next();
    A x[kCount], g[kCount];
    find_gradients<T>(spots, args, affine, x, g);
    spots.store<T>(args.grad_residual, g);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (projects) g[i] += fused((x[i] - affine.center) * unit, p.along, p.offset);
      g[i] *= affine.scale;
    }
    spots.store<T>(args.grad_input, g);
  }
}

}  // namespace

void gradient_sums(const Device& device, const BatchNormBackward& args, double* grad_means) {
  visit_float_type(args.dtype, [&](auto element) {
    using T = decltype(element);
    const auto kernel = masked_sums_kernel<T>;
    reduce(device, "masked BatchNorm gradient sums", kernel, args,
           SaveMaskedSums<Compute<T>>{args, grad_means});
  });
}

void gradient_input(const Device& device, const BatchNormBackward& args) {
  const Tiling tiling(args);
  visit_float_type(args.dtype, [&](auto element) {
    const auto kernel = masked_input_kernel<decltype(element)>;
    device.launch("masked BatchNorm backward", kernel, tiling.grid(), tiling, args);
  });
}

}  // namespace dnnl_norm::gpu::masked
