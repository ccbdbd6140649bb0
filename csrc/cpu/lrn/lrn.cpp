// LRN forward and backward: the steps, for each element type and kind of exponent.
//
// Forward squares the input into a buffer, and sums the window from there. Backward finds the
// denominator again in the same way, and sums a second window.
#include "cpu/kernels.h"
#include "cpu/lrn/power.h"
#include "cpu/lrn/steps.h"
#include "cpu/streaming.h"

namespace dnnl_norm::cpu {
namespace {

template <class T, Exponent kKind>
class Steps final : public LrnSteps<Compute<T>> {
  using A = Compute<T>;
  static constexpr int64_t kLine = 64 / sizeof(T);

 public:
  Steps(Context& context, const Lrn& args)
      : args_(args),
        x_(static_cast<const T*>(args.input)),
        dy_(static_cast<const T*>(args.grad_output)),
        power_(args.beta),
        streaming_(!args.in_place() &&
                   should_stream(args.result, args.numel() * sizeof(T), context.threads)) {
    run_steps<A>(context, args, *this);
  }

  void square(Range run, A* squares) const override {
    const T* const x = x_ + run.begin;
    for_each_bundle<A>(0, run.size(), [&](auto bundle, int64_t j, auto count) DN_LAMBDA {
      bundle = bundle.load(x + j, count);
      (bundle * bundle).store(squares + j, count);
    });
  }

  void write_output(Range run, const Window<A>& squares, int64_t ahead) const override {
    const T* const x = x_ + run.begin;
    const auto with = [&](auto window) DN_LAMBDA {
      auto denominator = denominators(window);
      write(run, ahead, [&](auto bundle, int64_t j, auto count) DN_LAMBDA {
        bundle.prefetch(x, j + ahead);
        const auto power = denominator(bundle, j).power;
        return power * bundle.load(x + j, count);
      });
    };
    if constexpr (kKind == Exponent::kThreeQuarters && Simd<A>::kIsFloat) {
      // write() starts its bundles afresh at the first whole line.
      squares.in_quickest_form(run.begin % kLine == 0 && run.end % kLine == 0, with);
    } else {
      with(squares);
    }
  }

  void find_shares(Range run, const Window<A>& squares, A* scaled, A* shares,
                   int64_t ahead) const override {
    const T *const x = x_ + run.begin, *const dy = dy_ + run.begin;
    auto denominator = denominators(squares);
    for_each_bundle<A>(0, run.size(), [&](auto bundle, int64_t j, auto count) DN_LAMBDA {
      bundle.prefetch(x, j + ahead);
      const auto d = denominator(bundle, j);
      bundle = bundle.load(dy + j, count) * d.power;
      bundle.store(scaled + j);
      (bundle * (bundle.load(x + j, count) * d.reciprocal)).store(shares + j, count);
    });
  }

  void write_gradient(Range run, const Window<A>& shares, const A* scaled,
                      int64_t ahead) const override {
    const T *const x = x_ + run.begin, *const dy = dy_ + run.begin;
    const auto factor = static_cast<A>(-2 * args_.alpha * args_.beta);
    Window<A> sum = shares;
    write(run, ahead, [&](auto bundle, int64_t j, auto count) DN_LAMBDA {
      using B = decltype(bundle);
      B::prefetch(dy, j + ahead);
      return fma(B::load(x + j, count) * B::broadcast(factor), sum.template at<B>(j),
                 B::load(scaled + j));
    });
  }

 private:
  // Returns a function from a Bundle and a slot to d^-beta and 1 / d.
  template <class Sum>
  DN_INLINE auto denominators(Sum sum) const {
    const auto alpha = static_cast<A>(args_.alpha), k = static_cast<A>(args_.k);
    return [=, power = power_](auto bundle, int64_t slot) DN_MUTABLE_LAMBDA {
      using B = decltype(bundle);
      return power(fma(sum.template at<B>(slot), B::broadcast(alpha), B::broadcast(k)));
    };
  }

  // Stores value(bundle, offset in the run, count) throughout the run.
  template <class Value>
  DN_INLINE void write(Range run, int64_t ahead, const Value value) const {
    T* const result = static_cast<T*>(args_.result) + run.begin;
    const int64_t length = run.size();
    // Only whole lines stream.
    const bool streams = streaming_ && (length >= 16 * kLine || (run.begin | length) % kLine == 0);
    const int64_t lines_begin = streams ? -run.begin & (kLine - 1) : 0;
    const int64_t lines_end = streams ? length - (run.end & (kLine - 1)) : 0;
    // A store to part of a line that is not in cache would hold up the streaming ones behind it.
    for (const int64_t edge : {ahead, ahead + length}) {
      if (streams && (run.begin + edge) % kLine) prefetch(result, edge);
    }
    for (int64_t from = 0, to; from < length; from = to) {
      to = from < lines_begin ? lines_begin : from < lines_end ? lines_end : length;
      for_each_bundle<A>(from, to, [&](auto bundle, int64_t j, auto count) DN_LAMBDA {
        value(bundle, j, count).store(result + j, count, to == lines_end);
      });
    }
  }

  const Lrn& args_;
  const T *const x_, *const dy_;
  const InversePower<A, kKind> power_;
  const bool streaming_;
};

}  // namespace

void lrn(Context& context, const Lrn& args) {
  visit_float_type(args.dtype, [&](auto element) {
    using T = decltype(element);
    if (args.beta == 0.75) return void(Steps<T, Exponent::kThreeQuarters>(context, args));
    if (args.beta == 0.5) return void(Steps<T, Exponent::kHalf>(context, args));
    if (args.beta == 1) return void(Steps<T, Exponent::kOne>(context, args));
    Steps<T, Exponent::kAny>(context, args);
  });
}

}  // namespace dnnl_norm::cpu
