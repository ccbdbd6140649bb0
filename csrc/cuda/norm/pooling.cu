// The small kernels that work on the table of cells, between the phases of a norm with groups.
#include "cuda/phases.cuh"

namespace dnnl_norm::gpu {
namespace {

// A thread's work is a chain of loads, so narrow blocks spread it over more multiprocessors.
constexpr int kPoolingThreads = 2 * kWarp;

DN_DEVICE int64_t thread_number() { return int64_t{blockIdx.x} * kPoolingThreads + threadIdx.x; }

Grid a_thread_each(int64_t items) { return {ceil_div(items, kPoolingThreads), kPoolingThreads}; }

__global__ void __launch_bounds__(kPoolingThreads)
    fill_kernel(const Cells cells, const NormProblem whole) {
  const int64_t group = thread_number();
  if (group >= cells.groups()) return;
  const int64_t first = group * whole.group_size, sample = first / whole.shape.channels;
#pragma unroll 1
  for (int64_t cell = first; cell < first + whole.group_size; ++cell) {
    const int64_t channel = cell - sample * whole.shape.channels;
    cells.row(Cells::kWeight)[cell] = whole.weight.data ? whole.weight.read(channel, sample) : 1;
    if (whole.bias.data) cells.row(Cells::kBias)[cell] = whole.bias.read(channel, sample);
    if (whole.slopes.data) cells.row(Cells::kSlope)[cell] = whole.slopes.read(channel);
  }
  whole.mean.data ? cells.take_moments(whole, group) : cells.pool_moments(group);
}

// For each sample, or else their sum.
DN_DEVICE void write_gradient(const ChannelVector& to, const double* sums, const Shape& shape,
                              int64_t channel) {
  if (!to.data) return;
  double total = 0;
  for (int64_t sample = 0; sample < shape.samples; ++sample) {
    const double sum = sums[sample * shape.channels + channel];
    if (to.sample_stride) to.write(channel, sum, sample);
    total += sum;
  }
  if (!to.sample_stride) to.write(channel, total);
}

__global__ void __launch_bounds__(kPoolingThreads)
    gradients_kernel(const Cells cells, const NormBackward whole) {
  const int64_t item = thread_number();
  if (item < cells.groups()) cells.pool_gradient_sums(item);
  if (item >= whole.shape.channels) return;
  write_gradient(whole.grad_weight, cells.row(Cells::kGXhat), whole.shape, item);
  write_gradient(whole.grad_bias, cells.row(Cells::kG), whole.shape, item);
  write_gradient(whole.grad_slopes, cells.row(Cells::kGSlope), whole.shape, item);
}

}  // namespace

void fill_cells(const Device& device, const Cells& cells, const NormProblem& whole) {
  device.launch("pooling of statistics", fill_kernel, a_thread_each(cells.groups()), cells, whole);
}

void pool_gradient_sums(const Device& device, const Cells& cells, const NormBackward& whole) {
  const Grid grid = a_thread_each(std::max(cells.groups(), whole.shape.channels));
  device.launch("pooling of gradient sums", gradients_kernel, grid, cells, whole);
}

}  // namespace dnnl_norm::gpu
