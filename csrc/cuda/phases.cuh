// The launchers that backend.cpp puts together.
#pragma once

#include "common/pooling.h"
#include "cuda/device.cuh"

namespace dnnl_norm::gpu {

// Writes `args.stats` and `args.count`, and updates the running statistics.
void compute_stats(const Device& device, const NormForward& args);

// Takes `args.mean` and `args.variance`. Writes the output, copies those two to `args.stats` if
// that is present, and advances the counter. Does nothing without an output.
void apply(const Device& device, const NormForward& args);

// Writes the parameters' gradients and, unless it is null, the two rows of `grad_means`.
void gradient_sums(const Device& device, const NormBackward& args, double* grad_means);

// Takes `args.grad_means` unless frozen.
void gradient_input(const Device& device, const NormBackward& args);

// Fills in the parameters and the statistics: the given ones, or else the cells' own, pooled.
void fill_cells(const Device& device, const Cells& cells, const NormProblem& whole);

// Also writes the parameters' gradients.
void pool_gradient_sums(const Device& device, const Cells& cells, const NormBackward& whole);

// A norm with groups on small planes needs neither those phases nor a table of cells. Only the
// sizes decide, so that applying saved statistics repeats forward's bits in any layout.
bool has_small_planes(const NormProblem& problem);
void forward_on_small_planes(const Device& device, const NormForward& args);
void backward_on_small_planes(const Device& device, const NormBackward& args);

// The problem's `mask_bits`, or null without a mask.
const uint8_t* spread_mask(const Device& device, const NormProblem& problem);

void merge(Context& context, const Merge& args);

// LRN, from the fastest to the most general. None works in place. The first two return false,
// having launched nothing, if the window is beyond them.
bool lrn_in_registers(const Device& device, const Lrn& args);
bool lrn_in_tiles(const Device& device, const Lrn& args);
void lrn_in_sweeps(const Device& device, const Lrn& args);

}  // namespace dnnl_norm::gpu
