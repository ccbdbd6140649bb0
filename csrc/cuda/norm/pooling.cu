// The small kernels that work on the table of cells, between the phases of a norm with groups.
#include "cuda/norm/team.cuh"
#include "cuda/phases.cuh"

namespace dnnl_norm::gpu {
namespace {

__global__ void __launch_bounds__(kThreads)
    fill_kernel(const Teams teams, const Cells cells, const NormProblem whole) {
  Team team(teams);
  const int64_t first = team.group * whole.group_size, sample = first / whole.shape.channels;
  team.for_each(whole.group_size, [&](int64_t n) {
    const int64_t cell = first + n, channel = cell - sample * whole.shape.channels;
    cells.row(Cells::kWeight)[cell] = whole.weight.data ? whole.weight.read(channel, sample) : 1;
    if (whole.bias.data) cells.row(Cells::kBias)[cell] = whole.bias.read(channel, sample);
    if (whole.slopes.data) cells.row(Cells::kSlope)[cell] = whole.slopes.read(channel);
  });
  if (whole.mean.data) {
    cells.take_moments(team, whole, team.group);
  } else {
    cells.pool_moments(team, team.group);
  }
}

// Writes a channel's gradient for each sample, or else their sum.
DN_DEVICE void write_gradient(const ChannelVector& to, const double* sums, const Shape& shape,
                              int64_t channel) {
  if (!to.data) return;
  if (to.sample_stride) {
#pragma unroll 1
    for (int64_t sample = 0; sample < shape.samples; ++sample) {
      to.write(channel, sums[sample * shape.channels + channel], sample);
    }
    return;
  }
  double total = 0;
#pragma unroll 8  // With no store in this loop, eight loads are in flight.
  for (int64_t sample = 0; sample < shape.samples; ++sample) {
    total += sums[sample * shape.channels + channel];
  }
  to.write(channel, total);
}

// The first blocks pool the groups. In the others, each thread takes a channel's gradients.
__global__ void __launch_bounds__(kThreads)
    gradients_kernel(const Teams teams, const Cells cells, const NormBackward whole) {
  if (blockIdx.x < teams.blocks()) {
    Team team(teams);
    return cells.pool_gradient_sums(team, team.group);
  }
  const int64_t channel = (blockIdx.x - teams.blocks()) * kThreads + threadIdx.x;
  if (channel >= whole.shape.channels) return;
  write_gradient(whole.grad_weight, cells.row(Cells::kGXhat), whole.shape, channel);
  write_gradient(whole.grad_bias, cells.row(Cells::kG), whole.shape, channel);
  write_gradient(whole.grad_slopes, cells.row(Cells::kGSlope), whole.shape, channel);
}

}  // namespace

void fill_cells(const Device& device, const Cells& cells, const NormProblem& whole) {
  const Teams teams(cells.groups(), whole.group_size);
  device.launch("pooling of statistics", fill_kernel, teams.grid(), teams, cells, whole);
}

void pool_gradient_sums(const Device& device, const Cells& cells, const NormBackward& whole) {
  const Teams teams(cells.groups(), whole.group_size);
  Grid grid = teams.grid();
  grid.blocks += ceil_div(whole.shape.channels, kThreads);
  device.launch("pooling of gradient sums", gradients_kernel, grid, teams, cells, whole);
}

}  // namespace dnnl_norm::gpu
