// LRN forward and backward, a tile at a time.
#include "cpu/kernels.h"
#include "cpu/lrn_power.h"
#include "cpu/lrn_tiling.h"

namespace dnnl_norm::cpu {
namespace {

using Box = LrnTiling::Box;

template <int kLanes, class Visit>
DN_INLINE void for_each_vector(int64_t begin, int64_t end, Visit visit) {
  for (; begin + kLanes <= end; begin += kLanes) visit(begin, Full{});
  if (begin < end) visit(begin, static_cast<int>(end - begin));
}

// A window's sum along one axis of a buffer. It is summed afresh for each element: a running sum
// would lose the small values next to a large one.
template <class A>
struct Window {
  const A* first;
  int64_t pitch, taps;

  DN_INLINE typename Simd<A>::Value operator()(int64_t slot) const {
    const A* from = first + slot;
    auto sum = Simd<A>::load(from);
    int64_t left = taps - 1;
    for (; left >= 2; left -= 2, from += 2 * pitch) {
      sum += Simd<A>::load(from + pitch) + Simd<A>::load(from + 2 * pitch);
    }
    return left ? sum + Simd<A>::load(from + pitch) : sum;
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
    for (int64_t slot = span.begin / Simd<A>::kLanes * Simd<A>::kLanes; slot < span.end;
         slot += Simd<A>::kLanes) {
      Simd<A>::store(to + slot, sum(slot));
    }
    values = to;
  }
  return window(last);
}

// One thread's tiles.
template <class T, Exponent kKind>
class Worker {
  using A = Compute<T>;
  using S = Simd<A>;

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
    tiling_.for_each_run(box, [x = x(), squares = squares_](int64_t at, int64_t slot, int64_t length)
                                  DN_LAMBDA {
      for_each_vector<S::kLanes>(0, length, [&](int64_t j, auto count) DN_LAMBDA {
        const auto value = S::load(x + at + j, count);
        S::store(squares + slot + j, value * value, count);
      });
    });
  }

  // Returns a function from a slot to d^-beta and 1 / d.
  auto denominators(const Box& box) const {
    return [sum = sum_leading_axes(tiling_, box, false, squares_, spare_), power = power_,
            alpha = S::broadcast(args_.alpha), k = S::broadcast(args_.k)](int64_t slot)
               DN_LAMBDA { return power(S::fma(sum(slot), alpha, k)); };
  }

  // Stores value(offset in the tensor, slot, count) throughout the box. Whole lines may stream.
  template <class Value>
  DN_INLINE void write(const Box& box, const Value value) const {
    constexpr int64_t kLine = 64 / sizeof(T);
    T* const result = static_cast<T*>(args_.result);
    tiling_.for_each_run(box, [&](int64_t at, int64_t slot, int64_t length) DN_LAMBDA {
      const int64_t end = at + length, shift = slot - at;
      const bool streams = streaming_ && (length >= 16 * kLine || (at | length) % kLine == 0);
      const int64_t cuts[] = {at, streams ? round_up(at, kLine) : end,
                              streams ? end / kLine * kLine : end, end};
#pragma GCC unroll 1
      for (int part = 0; part < 3; ++part) {
        for_each_vector<S::kLanes>(cuts[part], cuts[part + 1], [&](int64_t i, auto count) DN_LAMBDA {
          S::store(result + i, value(i, i + shift, count), count, part == 1);
        });
      }
    });
  }

  void write_output(const Box& box, int64_t ahead) const {
    write(box, [x = x(), ahead, denominator = denominators(box)](int64_t i, int64_t slot, auto count)
                   DN_LAMBDA {
                     prefetch(x, i + ahead);
                     return S::load(x + i, count) * denominator(slot).power;
                   });
  }

  // scaled = dy d^-beta, and shares = scaled x / d.
  void find_shares(const Box& box, int64_t ahead) const {
    tiling_.for_each_run(box, [x = x(), dy = dy(), scaled = scaled_, shares = shares_, ahead,
                               denominator = denominators(box)](int64_t at, int64_t slot,
                                                                int64_t length) DN_LAMBDA {
      for_each_vector<S::kLanes>(0, length, [&](int64_t j, auto count) DN_LAMBDA {
        prefetch(x, at + j + ahead);
        const auto d = denominator(slot + j);
        const auto value = S::load(dy + at + j, count) * d.power;
        S::store(scaled + slot + j, value);
        S::store(shares + slot + j, value * (S::load(x + at + j, count) * d.reciprocal), count);
      });
    });
  }

  void write_gradient(const Box& box, int64_t ahead) const {
    write(box, [x = x(), dy = dy(), scaled = scaled_, ahead,
                factor = S::broadcast(-2 * args_.alpha * args_.beta),
                sum = sum_leading_axes(tiling_, box, true, shares_, spare_)](
                   int64_t i, int64_t slot, auto count) DN_LAMBDA {
      prefetch(dy, i + ahead);
      return S::fma(S::load(x + i, count) * factor, sum(slot), S::load(scaled + slot));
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
