// The order in which a thread takes LRN's steps over its tiles, and the buffers between them.
#include "cpu/lrn/steps.h"

#include "cpu/lrn/tiling.h"
#include "cpu/tasks.h"

namespace dnnl_norm::cpu {
namespace {

using Box = LrnTiling::Box;

// One thread's scratch memory. Forward has neither `shares` nor `scaled`.
template <class A>
struct Buffers {
  A *squares, *shares, *scaled, *spare;

  static int64_t size(const LrnTiling& tiling) {
    const int spares = std::min(tiling.last_window_axis() - 1, 2);
    return ((tiling.backward() ? 3 : 1) + spares) * tiling.buffer_size();
  }

  Buffers(const LrnTiling& tiling, A* scratch)
      : squares(scratch),
        shares(tiling.backward() ? squares + tiling.buffer_size() : nullptr),
        scaled(tiling.backward() ? shares + tiling.buffer_size() : nullptr),
        spare((tiling.backward() ? scaled : squares) + tiling.buffer_size()) {
    std::fill_n(scratch, size(tiling), A(0));
  }
};

// Takes each step over a whole tile before the next step.
template <class A>
class TileWorker {
 public:
  TileWorker(const LrnTiling& tiling, const LrnSteps<A>& steps, A* scratch)
      : tiling_(tiling), steps_(steps), buffers_(tiling, scratch) {
    if (!tiling.joins_rows()) return;
    const auto& axis = tiling.axis(tiling.last_window_axis());
    seams_ = {positions_, round_up(kBundle, axis.extent * axis.pitch), axis.extent};
    for (int64_t slot = 0, position = 0; slot < seams_.period + kBundle; ++position) {
      if (position == axis.extent) position = 0;
      for (int64_t j = 0; j < axis.pitch && slot < seams_.period + kBundle; ++j) {
        positions_[slot++] = static_cast<A>(position);
      }
    }
  }

  void run(const Box& box, const Box& next) const {
    const int64_t ahead = tiling_.tensor_offset(next) - tiling_.tensor_offset(box);
    tiling_.backward() ? backward(box, ahead) : forward(box, ahead);
    if (!tiling_.same_borders(box, next)) {
      std::fill_n(buffers_.squares, (tiling_.backward() ? 2 : 1) * tiling_.buffer_size(), A(0));
    }
  }

 private:
  static constexpr int64_t kBundle = kMaxBundle * Simd<A>::kLanes;

  void forward(const Box& box, int64_t ahead) const {
    const Window<A> squares = sum_squares(box);
    tiling_.for_each_run(
        box, [&](Range run, int64_t slot) { steps_.write_output(run, squares.from(slot), ahead); });
  }

  void backward(const Box& box, int64_t ahead) const {
    Box neighbours;
    tiling_.widen(box, /*mirrored=*/true, neighbours);
    const Window<A> squares = sum_squares(neighbours);
    tiling_.for_each_run(neighbours, [&](Range run, int64_t slot) {
      steps_.find_shares(run, squares.from(slot), buffers_.scaled + slot, buffers_.shares + slot,
                         ahead);
    });
    const Window<A> shares = sum_leading_axes(box, /*mirrored=*/true, buffers_.shares);
    tiling_.for_each_run(box, [&](Range run, int64_t slot) {
      steps_.write_gradient(run, shares.from(slot), buffers_.scaled + slot, ahead);
    });
  }

  Window<A> sum_squares(const Box& box) const {
    Box inputs;
    tiling_.widen(box, /*mirrored=*/false, inputs);
    tiling_.for_each_run(
        inputs, [&](Range run, int64_t slot) { steps_.square(run, buffers_.squares + slot); });
    return sum_leading_axes(box, /*mirrored=*/false, buffers_.squares);
  }

  // Sums `values` along every window axis but the last, and returns the window for that one.
  Window<A> sum_leading_axes(const Box& box, bool mirrored, const A* values) const {
    const auto window = [&](int a, Seams<A> seams) {
      const auto& axis = tiling_.axis(a);
      seams.before = mirrored ? axis.after : axis.before;
      return Window<A>(values - seams.before * axis.pitch, axis.pitch, axis.taps(), seams);
    };
    const int last = tiling_.last_window_axis();
    for (int a = 1; a < last; ++a) {
      Range span = tiling_.buffer_span(box);
      for (int later = a + 1; later <= last; ++later) {
        const auto& axis = tiling_.axis(later);
        span.begin -= (mirrored ? axis.after : axis.before) * axis.pitch;
        span.end += (mirrored ? axis.before : axis.after) * axis.pitch;
      }
      Window<A> sum = window(a, {});
      A* const to = buffers_.spare + (a - 1) % 2 * tiling_.buffer_size();
      constexpr int kLanes = Simd<A>::kLanes;
      for_each_bundle<A>(span.begin / kLanes * kLanes, round_up(span.end, kLanes),
                         [&](auto bundle, int64_t slot, auto) DN_LAMBDA {
                           sum.template at<decltype(bundle)>(slot).store(to + slot);
                         });
      values = to;
    }
    return window(last, seams_);
  }

  const LrnTiling& tiling_;
  const LrnSteps<A>& steps_;
  const Buffers<A> buffers_;
  Seams<A> seams_;
  A positions_[LrnTiling::kLongestJoinedRow + 2 * kBundle];
};

// Goes along the one window axis a row at a time. Each buffer is a ring of just a window's rows, so
// it stays in cache, and the window is simply all of its rows.
template <class A>
class SweepWorker {
 public:
  SweepWorker(const LrnTiling& tiling, const LrnSteps<A>& steps, A* scratch)
      : tiling_(tiling), steps_(steps), buffers_(tiling, scratch) {}

  void run(const Box& box, const Box& next) const {
    constexpr int64_t kRowsAhead = 2;
    const auto& axis = tiling_.axis(1);
    const Range rows = box.range[1];
    const int64_t width = box.range[2].size(), taps = axis.taps();
    const int64_t origin = tiling_.tensor_offset(box) - rows.begin * axis.stride;
    const int64_t to_next = tiling_.tensor_offset(next) - tiling_.tensor_offset(box);

    const auto run = [&](int64_t row) {
      return Range{origin + row * axis.stride, origin + row * axis.stride + width};
    };
    const auto exists = [&](int64_t row) { return row >= 0 && row < axis.extent; };
    const auto in = [&](A* ring, int64_t row) {
      return ring + (row + 2 * taps) % taps * axis.pitch;
    };
    // From `row` to the row that is read kRowsAhead turns later, by a step that leads it by `lead`.
    const auto ahead = [&](int64_t row, int64_t lead) {
      const int64_t distance = lead + kRowsAhead;
      const bool wraps = row + distance >= std::min(axis.extent, rows.end + lead);
      return wraps ? to_next + (distance - rows.size()) * axis.stride : distance * axis.stride;
    };
    const Window<A> squares(buffers_.squares, axis.pitch, taps);
    const Window<A> shares(buffers_.shares, axis.pitch, taps);

    const int64_t lead = tiling_.backward() ? taps - 1 : axis.after;
    const int64_t warm_up = tiling_.backward() ? 2 * (taps - 1) : taps - 1;
    for (int64_t row = rows.begin - warm_up; row < rows.end; ++row) {
      if (A* const to = in(buffers_.squares, row + lead); exists(row + lead)) {
        steps_.square(run(row + lead), to);
      } else {
        std::fill_n(to, width, A(0));
      }
      if (!tiling_.backward()) {
        if (row >= rows.begin) steps_.write_output(run(row), squares, ahead(row, lead));
        continue;
      }
      const int64_t share = row + axis.before;
      if (share < rows.begin - axis.after) continue;
      if (A* const to = in(buffers_.shares, share); exists(share)) {
        steps_.find_shares(run(share), squares, in(buffers_.scaled, share), to,
                           ahead(share, axis.after));
      } else {
        std::fill_n(to, width, A(0));
      }
      if (row < rows.begin) continue;
      steps_.write_gradient(run(row), shares, in(buffers_.scaled, row), ahead(row, axis.before));
    }
  }

 private:
  const LrnTiling& tiling_;
  const LrnSteps<A>& steps_;
  const Buffers<A> buffers_;
};

template <class Worker>
void run_tiles(const LrnTiling& tiling, Range tiles, const Worker& worker) {
  Box boxes[2];
  tiling.locate(tiles.begin, boxes[tiles.begin % 2]);
  for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
    Box &box = boxes[tile % 2], &next = boxes[(tile + 1) % 2];
    tiling.locate(tile + 1, next);
    worker.run(box, next);
  }
}

}  // namespace

template <class A>
void run_steps(Context& context, const Lrn& args, const LrnSteps<A>& steps) {
  if (!LrnTiling::suits(args)) return run_steps_by_axes(context, args, steps);
  const LrnTiling tiling(args, context.threads);
  const int64_t size = Buffers<A>::size(tiling);
  A* const scratch = context.allocate<A>(size * tiling.tasks());
  run_tasks(context, tiling.tasks(), [&](int task) {
    const Range tiles = share(tiling.tiles(), tiling.tasks(), task);
    if (tiling.sweeps()) {
      run_tiles(tiling, tiles, SweepWorker<A>(tiling, steps, scratch + task * size));
    } else {
      run_tiles(tiling, tiles, TileWorker<A>(tiling, steps, scratch + task * size));
    }
  });
}

template void run_steps(Context&, const Lrn&, const LrnSteps<float>&);
template void run_steps(Context&, const Lrn&, const LrnSteps<double>&);

}  // namespace dnnl_norm::cpu
