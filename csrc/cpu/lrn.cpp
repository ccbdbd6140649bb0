// LRN forward and backward, a tile at a time.
#include "cpu/kernels.h"
#include "cpu/lrn_power.h"
#include "cpu/lrn_tiling.h"

namespace dnnl_norm::cpu {
namespace {

using Box = LrnTiling::Box;

// A window's sum along one axis of a buffer. It is summed afresh for each element: a running sum
// would lose the small values next to a large one.
template <class A>
struct Window {
  const A* first;
  int64_t pitch, taps;

  template <class B>
  DN_INLINE B at(int64_t slot) const {
    const A* from = first + slot;
    B sum = B::load(from);
    int64_t left = taps - 1;
    for (; left >= 2; left -= 2, from += 2 * pitch) {
      sum = sum + (B::load(from + pitch) + B::load(from + 2 * pitch));
    }
    return left ? sum + B::load(from + pitch) : sum;
  }
};

// Sums `values` along every window axis but the last, and returns the window that finishes the job.
template <class A>
Window<A> sum_leading_axes(const LrnTiling& tiling, const Box& box, bool mirrored, const A* values,
                           A* spare) {
  const auto window = [&](int a) {
    const auto& axis = tiling.axis(a);
    return Window<A>{values - (mirrored ? axis.after : axis.before) * axis.pitch, axis.pitch,
                     axis.before + axis.after + 1};
  };
  const int last = tiling.last_window_axis();
  for (int a = 1; a < last; ++a) {
    Range span = tiling.buffer_span(box);
    for (int later = a + 1; later <= last; ++later) {
      const auto& axis = tiling.axis(later);
      span.begin -= (mirrored ? axis.after : axis.before) * axis.pitch;
      span.end += (mirrored ? axis.before : axis.after) * axis.pitch;
    }
    const Window<A> sum = window(a);
    A* const to = spare + (a - 1) % 2 * tiling.buffer_size();
    constexpr int kLanes = Simd<A>::kLanes;
    for_each_batch<A>(span.begin / kLanes * kLanes, round_up(span.end, kLanes),
                      [&](auto batch, int64_t slot, auto)
                          DN_LAMBDA { sum.template at<decltype(batch)>(slot).store(to + slot); });
    values = to;
  }
  return window(last);
}

// One thread's tiles.
template <class T, Exponent kKind>
class Worker {
  using A = Compute<T>;

 public:
  static int64_t scratch_size(const Lrn& args, const LrnTiling& tiling) {
    return ((args.grad_output ? 3 : 1) + std::min(args.axes - 1, 2)) * tiling.buffer_size();
  }

  Worker(const Lrn& args, const LrnTiling& tiling, A* scratch, bool streaming)
      : args_(args),
        tiling_(tiling),
        power_(args.beta),
        streaming_(streaming),
        squares_(scratch),
        shares_(dy() ? squares_ + tiling.buffer_size() : nullptr),
        scaled_(dy() ? shares_ + tiling.buffer_size() : nullptr),
        spare_((dy() ? scaled_ : squares_) + tiling.buffer_size()) {
    std::fill_n(scratch, scratch_size(args, tiling), A(0));
  }

  void run(Range tiles) const {
    Box boxes[2], inputs, neighbours;
    tiling_.locate(tiles.begin, boxes[tiles.begin % 2]);
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
      Box &box = boxes[tile % 2], &next = boxes[(tile + 1) % 2];
      tiling_.locate(tile + 1, next);
      const int64_t ahead = tiling_.tensor_offset(next) - tiling_.tensor_offset(box);
      if (dy()) {
        tiling_.widen(box, /*mirrored=*/true, neighbours);
        tiling_.widen(neighbours, /*mirrored=*/false, inputs);
        square(inputs);
        find_shares(neighbours, ahead);
        write_gradient(box, ahead);
      } else {
        tiling_.widen(box, /*mirrored=*/false, inputs);
        square(inputs);
        write_output(box, ahead);
      }
      if (tile + 1 < tiles.end && !tiling_.same_borders(box, next)) {
        std::fill_n(squares_, (dy() ? 2 : 1) * tiling_.buffer_size(), A(0));
      }
    }
  }

 private:
  const T* x() const { return static_cast<const T*>(args_.input); }
  const T* dy() const { return static_cast<const T*>(args_.grad_output); }

  void square(const Box& box) const {
    const T* const x = this->x();
    A* const squares = squares_;
    tiling_.for_each_run(box, [&](int64_t at, int64_t slot, int64_t length) DN_LAMBDA {
      for_each_batch<A>(0, length, [&](auto batch, int64_t j, auto count) DN_LAMBDA {
        batch = batch.load(x + at + j, count);
        (batch * batch).store(squares + slot + j, count);
      });
    });
  }

  // Returns a function from a Batch and a slot to d^-beta and 1 / d.
  auto denominators(const Box& box) const {
    const Window<A> sum = sum_leading_axes(tiling_, box, false, squares_, spare_);
    const auto alpha = static_cast<A>(args_.alpha), k = static_cast<A>(args_.k);
    return [=, power = power_](auto batch, int64_t slot) DN_LAMBDA {
      using B = decltype(batch);
      return power(fma(sum.template at<B>(slot), B::broadcast(alpha), B::broadcast(k)));
    };
  }

  // Stores value(batch, offset in the tensor, slot, count) throughout the box.
  template <class Value>
  DN_INLINE void write(const Box& box, const Value value) const {
    constexpr int64_t kLine = 64 / sizeof(T);
    T* const result = static_cast<T*>(args_.result);
    tiling_.for_each_run(box, [&](int64_t at, int64_t slot, int64_t length) DN_LAMBDA {
      const int64_t end = at + length, shift = slot - at;
      // Only whole lines stream.
      const bool streams = streaming_ && (length >= 16 * kLine || (at | length) % kLine == 0);
      const int64_t lines_begin = streams ? round_up(at, kLine) : at;
      const int64_t lines_end = streams ? end / kLine * kLine : at;
      for (int64_t from = at, to; from < end; from = to) {
        to = from < lines_begin ? lines_begin : from < lines_end ? lines_end : end;
        for_each_batch<A>(from, to, [&](auto batch, int64_t i, auto count) DN_LAMBDA {
          value(batch, i, i + shift, count).store(result + i, count, to == lines_end);
        });
      }
    });
  }

  void write_output(const Box& box, int64_t ahead) const {
    const T* const x = this->x();
    const auto denominator = denominators(box);
    write(box, [&](auto batch, int64_t i, int64_t slot, auto count) DN_LAMBDA {
      batch.prefetch(x, i + ahead);
      return denominator(batch, slot).power * batch.load(x + i, count);
    });
  }

  // scaled = dy d^-beta, and shares = scaled x / d.
  void find_shares(const Box& box, int64_t ahead) const {
    const T *const x = this->x(), *const dy = this->dy();
    A *const scaled = scaled_, *const shares = shares_;
    const auto denominator = denominators(box);
    tiling_.for_each_run(box, [&](int64_t at, int64_t slot, int64_t length) DN_LAMBDA {
      for_each_batch<A>(0, length, [&](auto batch, int64_t j, auto count) DN_LAMBDA {
        batch.prefetch(x, at + j + ahead);
        const auto d = denominator(batch, slot + j);
        batch = batch.load(dy + at + j, count) * d.power;
        batch.store(scaled + slot + j);
        (batch * (batch.load(x + at + j, count) * d.reciprocal)).store(shares + slot + j, count);
      });
    });
  }

  void write_gradient(const Box& box, int64_t ahead) const {
    const T *const x = this->x(), *const dy = this->dy();
    const A* const scaled = scaled_;
    const auto factor = static_cast<A>(-2 * args_.alpha * args_.beta);
    const Window<A> sum = sum_leading_axes(tiling_, box, true, shares_, spare_);
    write(box, [&](auto batch, int64_t i, int64_t slot, auto count) DN_LAMBDA {
      using B = decltype(batch);
      B::prefetch(dy, i + ahead);
      return fma(B::load(x + i, count) * B::broadcast(factor), sum.template at<B>(slot),
                 B::load(scaled + slot));
    });
  }

  const Lrn& args_;
  const LrnTiling& tiling_;
  const InversePower<A, kKind> power_;
  const bool streaming_;
  A *const squares_, *const shares_, *const scaled_, *const spare_;
};

template <class T, Exponent kKind>
void run_workers(Context& context, const Lrn& args) {
  const LrnTiling tiling(args, context.threads);
  const int64_t bytes = tiling.axis(0).extent * tiling.axis(0).stride * sizeof(T);
  const bool streaming = !args.in_place() && should_stream(args.result, bytes, context.threads);
  const int64_t size = Worker<T, kKind>::scratch_size(args, tiling);
  auto* const scratch = context.allocate<Compute<T>>(size * tiling.tasks());
  run_tasks(context, tiling.tasks(), [&](int task) {
    Worker<T, kKind>(args, tiling, scratch + task * size, streaming)
        .run(share(tiling.tiles(), tiling.tasks(), task));
  });
}

}  // namespace

void lrn(Context& context, const Lrn& args) {
  visit_float_type(args.dtype, [&](auto element) {
    using T = decltype(element);
    if (args.beta == 0.75) return run_workers<T, Exponent::kThreeQuarters>(context, args);
    if (args.beta == 0.5) return run_workers<T, Exponent::kHalf>(context, args);
    if (args.beta == 1) return run_workers<T, Exponent::kOne>(context, args);
    run_workers<T, Exponent::kAny>(context, args);
  });
}

}  // namespace dnnl_norm::cpu
