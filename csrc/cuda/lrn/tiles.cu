// LRN over several axes, or with a wide window. A block loads a box, which is its tile and a halo
// with zeros beyond the tensor, and sums it one axis at a time in shared memory.
#include "cuda/lrn/lrn.cuh"
#include "cuda/phases.cuh"

namespace dnnl_norm::gpu {
namespace {

constexpr int kCells = 8;  // Of the box, per thread.
constexpr int kTileThreads = 512;
constexpr int kMostCells = kCells * kTileThreads;
constexpr int kMostWindowAxes = 4;

// Beyond this many cells per result, sweeping through global memory does less work.
constexpr double kMostCost = 64;

struct Axis {
  int64_t extent, stride;
  int before = 0, after = 0;
  int tile = 1, halo = 0;
  unsigned tiles = 1, reciprocal = 0;

  DN_INLINE int side() const { return tile + 2 * halo; }

  // Makes the tiles equal, and no longer than `most`.
  void cut(int64_t most) { tile = static_cast<int>(ceil_div(extent, ceil_div(extent, most))); }
};

// The axes run from the innermost: inner, the window's, outer.
struct Tiling {
  Axis axes[kMostWindowAxes + 2];
  int count, cells;
};

// Where a thread's cells lie in the tensor.
struct Cells {
  int64_t corner = 0;  // The box's first cell, which may lie before the tensor.
  unsigned offset[kCells] = {};
  unsigned outside = 0, in_halo = 0;  // A bit per cell.

  static DN_DEVICE int in_box(int cell) { return cell * blockDim.x + threadIdx.x; }
  DN_DEVICE bool exists(int cell) const { return !(outside >> cell & 1); }
  DN_DEVICE bool in_tile(int cell) const { return !((outside | in_halo) >> cell & 1); }

  DN_DEVICE explicit Cells(const Tiling& tiling) {
    unsigned rest[kCells], block = blockIdx.x;
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell) {
      rest[cell] = in_box(cell);
      if (in_box(cell) >= tiling.cells) outside |= 1u << cell;
    }
#pragma unroll 1
    for (int a = 0; a < tiling.count; ++a) {
      const Axis& axis = tiling.axes[a];
      if (axis.extent == 1) continue;
      const int64_t origin = int64_t{block % axis.tiles} * axis.tile - axis.halo;
      corner += origin * axis.stride;
      const unsigned first = clamp_to(-origin, axis.side());
      const unsigned present = clamp_to(axis.extent - origin, axis.side()) - first;
      block /= axis.tiles;
#pragma unroll
      for (int cell = 0; cell < kCells; ++cell) {
        const unsigned quotient = __umulhi(2 * rest[cell], axis.reciprocal);
        const unsigned at = rest[cell] - quotient * axis.side();
        rest[cell] = quotient;
        offset[cell] += at * static_cast<unsigned>(axis.stride);
        if (at - first >= present) outside |= 1u << cell;
        if (at - axis.halo >= static_cast<unsigned>(axis.tile)) in_halo |= 1u << cell;
      }
    }
  }

  template <class T>
  DN_DEVICE void load(const void* data, T (&values)[kCells]) const {
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell) {
      values[cell] = exists(cell) ? static_cast<const T*>(data)[corner + offset[cell]] : T{};
    }
  }
};

// Replaces each cell by its window's sum. Where a window leaves the box the result is wrong, but
// the halo keeps those cells from reaching the tile.
template <class A>
DN_DEVICE void sum_windows(const Tiling& tiling, bool mirrored, A (&values)[kCells]) {
  A* box = shared_memory<A>();
  int step = tiling.axes[0].side();
#pragma unroll 1
  for (int a = 1; a < tiling.count - 1; ++a) {
    const Axis& axis = tiling.axes[a];
    const int back = (mirrored ? axis.after : axis.before) * step;
    const int ahead = (mirrored ? axis.before : axis.after) * step;
    bool fits[kCells];
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell) {
      const int at = Cells::in_box(cell);
      box[at] = values[cell];
      values[cell] = 0;
      fits[cell] = at >= back && at + ahead < tiling.cells;
    }
    __syncthreads();
#pragma unroll 1
    for (int shift = -back; shift <= ahead; shift += step) {
#pragma unroll
      for (int cell = 0; cell < kCells; ++cell) {
        if (fits[cell]) values[cell] += box[Cells::in_box(cell) + shift];
      }
    }
    __syncthreads();
    step *= axis.side();
  }
}

template <class T, bool kBackward>
__global__ void __launch_bounds__(kTileThreads, sizeof(T) == 8 ? 1 : 2)
    lrn_tile_kernel(const __grid_constant__ Tiling tiling, const LrnFormula<Compute<T>> formula,
                    const void* input, const void* grad_output, void* result) {
  using A = Compute<T>;
  const Cells cells(tiling);
  T x[kCells];
  [[maybe_unused]] T dy[kCells];
  cells.load(input, x);
  if constexpr (kBackward) cells.load(grad_output, dy);

  A sums[kCells], results[kCells];
#pragma unroll
  for (int cell = 0; cell < kCells; ++cell) sums[cell] = to_compute(x[cell]) * to_compute(x[cell]);
  sum_windows(tiling, false, sums);
#pragma unroll
  for (int cell = 0; cell < kCells; ++cell) {
    const LrnFactors<A> factors = formula.factors(sums[cell]);
    if constexpr (kBackward) {
      const A gradient = to_compute(dy[cell]);
      results[cell] = gradient * factors.power;
      sums[cell] = cells.exists(cell) ? factors.influence(to_compute(x[cell]), gradient) : 0;
    } else {
      results[cell] = to_compute(x[cell]) * factors.power;
    }
  }
  if constexpr (kBackward) sum_windows(tiling, true, sums);

#pragma unroll
  for (int cell = 0; cell < kCells; ++cell) {
    if (!cells.in_tile(cell)) continue;
    A value = results[cell];
    if constexpr (kBackward) value = formula.gradient(to_compute(x[cell]), value, sums[cell]);
    static_cast<T*>(result)[cells.corner + cells.offset[cell]] = from_compute<T>(value);
  }
}

// Shares `room` cells among the window's axes. Returns the cells per result, or infinity.
double cut_window_axes(Tiling& tiling, int room, bool backward) {
  const int count = tiling.count - 2;
  bool done[kMostWindowAxes + 1] = {};
  double cost = 1;
  for (int left = count; left > 0; --left) {
    int shortest = 0;  // Goes first, so that the others get what it leaves.
    for (int a = 1; a <= count; ++a) {
      if (done[a]) continue;
      if (!shortest || tiling.axes[a].extent < tiling.axes[shortest].extent) shortest = a;
    }
    done[shortest] = true;
    Axis& axis = tiling.axes[shortest];
    const int side = static_cast<int>(std::pow(room + 0.5, 1.0 / left));
    axis.halo = std::max(axis.before, axis.after);
    // Backward takes a sum of sums, except that nothing lies beyond an axis that fits whole.
    if (backward && axis.extent + 2 * axis.halo > side) axis.halo = axis.before + axis.after;
    if (side <= 2 * axis.halo) return INFINITY;
    axis.cut(side - 2 * axis.halo);
    room /= axis.side();
    cost *= static_cast<double>(axis.side()) / axis.tile;
  }
  return cost;
}

int count_cells(const Tiling& tiling) {
  int cells = 1;
  for (int a = 0; a < tiling.count; ++a) cells *= tiling.axes[a].side();
  return cells;
}

// False if no box is worth it.
bool choose_tiling(const Lrn& args, Tiling& best) {
  if (args.axes > kMostWindowAxes || std::max(args.before, args.after) > kMostCells) return false;
  Tiling tiling{};
  int64_t stride = 1;
  const auto add_axis = [&](int64_t extent, int64_t before, int64_t after) {
    tiling.axes[tiling.count++] = {extent, stride, static_cast<int>(std::min(before, extent - 1)),
                                   static_cast<int>(std::min(after, extent - 1))};
    stride *= extent;
  };
  add_axis(args.inner, 0, 0);
  for (int a = args.axes; a-- > 0;) add_axis(args.extents[a], args.before, args.after);
  add_axis(args.outer, 0, 0);

  // A longer piece of the inner axis coalesces better, and leaves less room for the others.
  double best_cost = kMostCost;
  Axis& inner = tiling.axes[0];
  for (int piece = kWarp; piece > 0; piece /= 2) {
    if (piece / 2 >= args.inner) continue;
    inner.cut(piece);
    const double scatter = inner.tile == args.inner ? 1 : 1 + 8.0 / inner.tile;
    const double cost =
        scatter * cut_window_axes(tiling, kMostCells / inner.tile, args.grad_output);
    if (cost < best_cost) best = tiling, best_cost = cost;
  }
  if (best_cost == kMostCost) return false;

  for (Axis* axis : {&best.axes[0], &best.axes[best.count - 1]}) {
    axis->cut(kMostCells / (count_cells(best) / axis->tile));
  }
  best.cells = count_cells(best);
  return true;
}

}  // namespace

bool lrn_in_tiles(const Device& device, const Lrn& args) {
  Tiling tiling{};
  if (!choose_tiling(args, tiling)) return false;
  int64_t blocks = 1, span = 0;
  for (int a = 0; a < tiling.count; ++a) {
    Axis& axis = tiling.axes[a];
    blocks *= ceil_div(axis.extent, axis.tile);
    span += (axis.side() - 1) * axis.stride;
    axis.tiles = static_cast<unsigned>(ceil_div(axis.extent, axis.tile));
    axis.reciprocal = static_cast<unsigned>(ceil_div(int64_t{1} << 31, axis.side()));
  }
  if (span > UINT_MAX) return false;  // Offsets within a box have 32 bits, to save registers.
  const int threads = static_cast<int>(round_up(ceil_div(tiling.cells, kCells), kWarp));
  visit_lrn(args, [&](auto x, auto backward) {
    using T = decltype(x);
    device.launch("LRN", lrn_tile_kernel<T, decltype(backward)::value>,
                  {blocks, threads, threads * kCells * sizeof(Compute<T>)}, tiling,
                  LrnFormula<Compute<T>>(args), args.input, args.grad_output, args.result);
  });
  return true;
}

}  // namespace dnnl_norm::gpu
