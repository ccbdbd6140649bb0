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
  cells.spread(whole, group);
  if (!whole.mean.data) cells.pool_moments(group);
}

__global__ void __launch_bounds__(kPoolingThreads)
    gradients_kernel(const Cells cells, const NormBackward whole) {
  const int64_t item = thread_number();
  if (item < cells.groups()) cells.pool_gradient_sums(item);
  if (item < whole.shape.channels) cells.write_gradients(whole, item);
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
