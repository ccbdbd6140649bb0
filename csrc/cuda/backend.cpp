// The CUDA library's entry points: which phases a call runs, and in what order.
#include "cuda/phases.cuh"

namespace dnnl_norm::gpu {
namespace {

Cells all_cells(const Device& device, const NormProblem& whole, int rows, double* stats) {
  return {whole, 0, whole.shape.samples, device.allocate<double>(rows * whole.shape.cells()),
          stats};
}

void forward_with_groups(const Device& device, const NormForward& whole) {
  const Cells cells = all_cells(device, whole, Cells::kForwardRows, whole.stats);
  NormForward args = cells.for_phases(whole);
  if (!args.mean.data) {
    args.stats = cells.row(Cells::kMean);
    compute_stats(device, args);
    args.mean = cells.vector(Cells::kMean), args.variance = cells.vector(Cells::kVariance);
    args.stats = nullptr;
  }
  fill_cells(device, cells, whole);
  apply(device, args);
}

void backward_with_groups(const Device& device, const NormBackward& whole) {
  const Cells cells = all_cells(device, whole, Cells::kBackwardRows, nullptr);
  const NormBackward args = cells.for_phases(whole);
  fill_cells(device, cells, whole);
  if (args.needs_sums()) {
    gradient_sums(device, args, nullptr);
    pool_gradient_sums(device, cells, whole);
  }
  if (args.grad_input || args.grad_residual) gradient_input(device, args);
}

void norm_forward(Context& context, const NormForward& call) {
  const Device device(context);
  if (has_small_planes(call)) return forward_on_small_planes(device, call);
  if (call.group_size) return forward_with_groups(device, call);
  NormForward args = call;
  args.mask_bits = spread_mask(device, args);
  if (!args.mean.data) {
    const int64_t channels = args.shape.channels;
    if (!args.stats) args.stats = device.allocate<double>(2 * channels);
    if (!args.count && args.mask) args.count = device.allocate<double>(1);
    compute_stats(device, args);
    // Apply sees only the saved values, so it gives the same bits when later handed them.
    args.mean = {args.stats, 1, DType::kFloat64};
    args.variance = {args.stats + channels, 1, DType::kFloat64};
    args.stats = nullptr;
  }
  apply(device, args);
}

void norm_backward(Context& context, const NormBackward& call) {
  const Device device(context);
  if (has_small_planes(call)) return backward_on_small_planes(device, call);
  if (call.group_size) return backward_with_groups(device, call);
  NormBackward args = call;
  args.mask_bits = spread_mask(device, args);
  if (args.needs_sums()) {
    double* means = nullptr;
    if (args.grad_input && !args.frozen && !args.grad_means) {
      args.grad_means = means = device.allocate<double>(2 * args.shape.channels);
    }
    gradient_sums(device, args, means);
  }
  if (args.grad_input || args.grad_residual) gradient_input(device, args);
}

void lrn(Context& context, const Lrn& call) {
  const Device device(context);
  Lrn args = call;
  if (args.in_place()) {
    // A block reads its neighbours' elements, and nothing orders that before they are overwritten.
    int64_t bytes = args.numel();
    visit_float_type(args.dtype, [&](auto element) { bytes *= sizeof(element); });
    const void* copy = device.clone(args.result, bytes);
    if (args.input == args.result) args.input = copy;
    if (args.grad_output == args.result) args.grad_output = copy;
  }
  if (!lrn_in_registers(device, args) && !lrn_in_tiles(device, args)) lrn_in_sweeps(device, args);
}

constexpr Backend kBackend{norm_forward, norm_backward, merge, lrn, /*needs_aligned_samples=*/true};

}  // namespace
}  // namespace dnnl_norm::gpu

DN_EXPORT const dnnl_norm::Backend* dnnl_norm_backend() { return &dnnl_norm::gpu::kBackend; }
