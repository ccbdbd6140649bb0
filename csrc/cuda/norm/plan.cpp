#include "cuda/norm/plan.h"

#include <numeric>

#include "cuda/device.cuh"

namespace dnnl_norm::gpu {
namespace {

// In packs: two cache lines. A wider strip would leave more partial sums to merge.
constexpr int kStripWidth = 16;

// About what a block's start and finish cost, in passes.
constexpr int kBlockOverhead = 8;

// Columns keep a partial sum for each position in a plane, and need a launch to merge them. That
// pays only over many rows of short planes.
bool prefers_planes(const Shape& shape) {
  return shape.inner >= 32 || (shape.inner >= kOctet && shape.outer < 32);
}

int64_t lay_out_planes(Plan& plan, int lanes) {
  const int64_t inner = plan.shape.inner;
  const int64_t latest_start = kOctet - std::gcd<int64_t>(inner, kOctet);
  plan.ragged = latest_start != 0;
  plan.width = round_up(latest_start + inner, kOctet);
  const int64_t packs = plan.shape.outer * plan.width / lanes;
  plan.threads = threads_for(ceil_div(packs, kPassesPerStep));
  plan.rows = static_cast<int>(plan.threads * lanes / plan.width);
  plan.columns = static_cast<int>(plan.threads * lanes % plan.width);
  plan.passes = ceil_div(packs, plan.threads);
  return plan.shape.channels;
}

int64_t lay_out_columns(Plan& plan, int lanes) {
  plan.ragged = plan.numel % lanes != 0;
  plan.width = std::lcm<int64_t>(plan.shape.channels * plan.shape.inner, kOctet);
  const int64_t packs = plan.width / lanes, strips = ceil_div(packs, kStripWidth);
  plan.threads = kThreads;
  plan.columns = static_cast<int>(round_up(ceil_div(packs, strips), kOctet / lanes));
  plan.rows = kThreads / plan.columns;
  plan.passes = ceil_div(ceil_div(plan.per_sample, plan.width), plan.rows);
  plan.strips = static_cast<unsigned>(ceil_div(packs, plan.columns));
  return ceil_div(packs, plan.columns) * plan.shape.samples;
}

// A last wave of few blocks cannot keep memory busy, so try the splits that just fill 1, 2, ...
// waves, and take the one that finishes first.
int choose_passes_per_block(int64_t passes, int64_t tracks, int64_t wave) {
  const int64_t fewest_splits = ceil_div(passes, kMostPassesPerBlock);
  const int64_t fewest_waves = ceil_div(tracks * fewest_splits, wave);
  int64_t best = 0, best_time = INT64_MAX;
  for (int64_t waves = fewest_waves; waves < fewest_waves + 4; ++waves) {
    const int64_t each = round_up(ceil_div(passes, waves * wave / tracks), kPassesPerStep);
    const int64_t time = ceil_div(tracks * ceil_div(passes, each), wave) * (each + kBlockOverhead);
    if (time < best_time) best = each, best_time = time;
  }
  return static_cast<int>(best);
}

}  // namespace

Plan make_plan(const Shape& shape, int lanes, bool aligned) {
  Plan plan{};
  plan.shape = shape;
  plan.numel = shape.numel(), plan.per_sample = shape.per_sample();
  plan.aligned = aligned;
  plan.planes = prefers_planes(shape);
  const int64_t tracks = plan.planes ? lay_out_planes(plan, lanes) : lay_out_columns(plan, lanes);
  if (tracks > INT_MAX) throw std::length_error("too many channels for the CUDA kernels");
  plan.tracks = static_cast<unsigned>(tracks);
  plan.passes = round_up(plan.passes, kPassesPerStep);
  return plan;
}

void split_tracks(Plan& plan, int64_t resident) {
  plan.passes_per_block = choose_passes_per_block(plan.passes, plan.tracks, resident);
  plan.splits = static_cast<unsigned>(ceil_div(plan.passes, plan.passes_per_block));
}

}  // namespace dnnl_norm::gpu
