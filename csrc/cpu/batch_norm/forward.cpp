// BatchNorm forward: the stats and apply phases.
#include "cpu/batch_norm/affine.h"
#include "cpu/batch_norm/map_loops.h"
#include "cpu/batch_norm/schedule.h"
#include "cpu/batch_norm/workspace.h"
#include "cpu/kernels.h"
#include "cpu/streaming.h"

namespace dnnl_norm::cpu {
namespace {

// Deviations from a pivot, in precision A.
template <class T, class A>
struct Deviations {
  using Element = T;
  using S = Simd<A>;
  static constexpr int kRows = 1;
  static constexpr bool kStaged = false;

  const T* x;

  DN_INLINE void prefetch(int64_t index) const { cpu::prefetch(x, index); }

  template <class Count>
  DN_INLINE TwoValues<S> operator()(int64_t index, const typename S::Value* pivot,
                                    Count count) const {
    const auto deviation = S::load(x + index, count) - *pivot;
    return {deviation, deviation};
  }
};

template <class T, class Act, bool kResidual>
struct Apply {
  using Element = T;
  using S = Simd<Compute<T>>;
  static constexpr int kRows = kShift + 1;
  static constexpr bool kStaged = false;
  using Value = typename S::Value;

  const T *x, *residual;
  T* y;
  uint8_t* workspace;
  Compute<T> slope;
  bool streaming;

  DN_INLINE void prefetch(int64_t index) const {
    cpu::prefetch(x, index);
    if (kResidual) cpu::prefetch(residual, index);
  }

  template <class Count>
  DN_INLINE Value argument(int64_t index, const Value* k, Count count) const {
    return preactivation<S, kResidual>(S::load(x + index, count) - k[kCenter], k, residual, index,
                                       count);
  }

  template <class Count>
  DN_INLINE void operator()(int64_t index, const Value* k, Count count) const {
    const auto z = argument(index, k, count);
    const auto result = Act::template value<S>(z, slope);  // First, so that the gate is found once.
    if constexpr (Act::kGated) {
      if (workspace)
        write_bits<S::kLanes>(workspace, index, S::to_bits(Act::template gate<S>(z)), count);
    }
    S::store(y + index, result, count, streaming);
  }

  DN_INLINE void pair(int64_t index, const Value* k0, const Value* k1) const {
    const auto z0 = argument(index, k0, PairPart<T, 0>{}),
               z1 = argument(index, k1, PairPart<T, 1>{});
    const auto first = Act::template value<S>(z0, slope),
               second = Act::template value<S>(z1, slope);
    if constexpr (Act::kGated) {
      const unsigned bits =
          S::template pair_to_bits<T>(Act::template gate<S>(z0), Act::template gate<S>(z1));
      if (workspace) write_bits<2 * S::kLanes>(workspace, index, bits, Full{});
    }
    S::store_pair(y + index, first, second, streaming);
  }
};

// For every costly activation.
template <class T>
struct StagedApply {
  using Element = T;
  using S = Simd<Compute<T>>;
  static constexpr int kRows = kShift + 1;
  static constexpr bool kStaged = true;
  using Value = typename S::Value;

  FirstStage<T, false> first;
  T* y;
  bool streaming;
  mutable const Value* results = nullptr;

  DN_INLINE auto first_stage() const { return first; }
  DN_INLINE StagedApply last_stage(const Value* queue) const {
    return {first, y, streaming, queue};
  }

  DN_INLINE void prefetch(int64_t) const {}

  template <class Count>
  DN_INLINE void operator()(int64_t index, const Value*, Count count) const {
    S::store(y + index, *results++, count, streaming);
  }

  DN_INLINE void pair(int64_t index, const Value*, const Value*) const {
    S::store_pair(y + index, results[0], results[1], streaming);
    results += 2;
  }
};

template <class T>
class Forward final : public Phases {
  using A = Compute<T>;

 public:
  Forward(Context& context, const BatchNormForward& args)
      : args_(args),
        partition_(args.shape, context.threads, !args.mean.data && args.output),
        x_(static_cast<const T*>(args.input)),
        formulas_(args.activation) {
    const int64_t numel = args.shape.numel();
    const bool computes_stats = !args.mean.data;
    if (computes_stats) {
      means_ = {context, partition_, 1};
      sums_ = {context, partition_};
    }
    table_ = {context, partition_, kShift + 1};
    streaming_ = args.output != args.input && args.output != args.residual &&
                 should_stream(args.output, numel * sizeof(T), context.threads);
    if (args.workspace) {
      args.workspace[numel / 8] = 0;  // For the bits that belong to no element.
      write(args.workspace + ceil_div(numel, 8), args.order_tag);
    }
    run_phases(context, partition_, *this, computes_stats, args.output);
  }

  int64_t element_bytes() const override { return sizeof(T); }

  // A channel's pivot is the median of three of its elements, so that it is seldom an outlier.
  void prepare(Range channels) const override {
    const auto [outer, all_channels, inner] = args_.shape;
    const T* const first = x_ + channels.begin * inner;
    const T* const middle = first + outer / 2 * all_channels * inner + inner / 2;
    const T* const last = first + (outer - 1) * all_channels * inner + inner * 2 / 3;
    Block<A> pivots;
    const auto choose = [&](int64_t step) DN_LAMBDA {
      for (int64_t c = 0; c < channels.size(); ++c) {
        const A a = widen(first[c * step]), b = widen(middle[c * step]), z = widen(last[c * step]);
        const A median = std::max(std::min(a, b), std::min(std::max(a, b), z));
        pivots[c] = median - median == 0 ? median : 0;
      }
    };
    inner == 1 ? choose(1) : choose(inner);
    table_.around(channels.begin).set(kCenter, channels, pivots);
  }

  void sum(Range channels, int64_t chunk, bool split_prefetch) const override {
    if constexpr (sizeof(T) > 1) {
      sum_tile(Deviations<T, A>{x_}, partition_, table_, sums_, channels, chunk, split_prefetch);
    }
  }

  void finish(Range channels) const override {
    Block<double> mean, variance;
    if (args_.mean.data) {
      load_channels(args_.mean, channels, mean);
      load_channels(args_.variance, channels, variance);
    } else {
      find_moments(channels, mean, variance);
      if (args_.running_mean.data) {
        update_running(args_.running_mean, channels, mean, 1, args_.momentum);
        update_running(args_.running_variance, channels, variance,
                       unbiased(1, args_.shape.per_channel()), args_.momentum);
      }
    }
    if (args_.stats) {
      std::copy_n(mean, channels.size(), args_.stats + channels.begin);
      std::copy_n(variance, channels.size(), args_.stats + args_.shape.channels + channels.begin);
    }
    if (args_.output) set_affine(table_.around(channels.begin), args_, channels, mean, variance);
  }

  void map(const Streams& elements, std::optional<Lookahead> ahead) const override {
    const Lookahead lookahead = ahead ? *ahead : Lookahead::near<T>(elements.count);
    const auto* const residual = static_cast<const T*>(args_.residual);
    T* const y = static_cast<T*>(args_.output);
    const auto run = [&](const auto& map) {
      map_streams(map, partition_, table_, elements, lookahead);
    };
    Activations::visit(args_.activation, [&](auto act) {
      using Act = decltype(act);
      if constexpr (sizeof(T) == 1 && !Act::kTakesInt8) {
        throw std::invalid_argument("this activation has no int8 kernel");
      } else if constexpr (Act::kCostly) {
        run(StagedApply<T>{{x_, residual, nullptr, formulas_.value}, y, streaming_});
      } else if (const auto slope = static_cast<A>(args_.slope); residual) {
        run(Apply<T, Act, true>{x_, residual, y, args_.workspace, slope, streaming_});
      } else {
        run(Apply<T, Act, false>{x_, residual, y, args_.workspace, slope, streaming_});
      }
    });
  }

 private:
  // Where the pivot was far from the mean, the variance cancels; and squares can overflow. Those
  // channels are summed again in double, around the mean that the first try found.
  void find_moments(Range channels, double* mean, double* variance) const {
    Block<double> pivots, offsets;
    const int64_t count = channels.size();
    const Table<A> table = table_.around(channels.begin);
    for (int64_t c = 0; c < count; ++c) pivots[c] = table.get(kCenter, channels.begin + c);
    moments_around(pivots, channels, offsets, mean, variance);
    const auto is_sound = [&](int64_t c) {
      return (offsets[c] * offsets[c] <= 12 * variance[c]) & (variance[c] < HUGE_VAL);
    };
    int64_t sound = 0;
    for (int64_t c = 0; c < count; ++c) sound += is_sound(c);
    if constexpr (sizeof(T) > 1) {
      if (sound == count) return;
      for (int64_t c = 0; c < count; ++c) pivots[c] = std::isfinite(mean[c]) ? mean[c] : pivots[c];
      means_.around(channels.begin).set(0, channels, pivots);
      for (int64_t chunk = 0; chunk < partition_.chunks; ++chunk) {
        sum_tile(Deviations<T, double>{x_}, partition_, means_, sums_, channels, chunk, false);
      }
      Block<double> unused, better_mean, better_variance;
      moments_around(pivots, channels, unused, better_mean, better_variance);
      for (int64_t c = 0; c < count; ++c) {
        if (is_sound(c)) continue;  // Its bits must not depend on which channels share its block.
        mean[c] = better_mean[c];
        variance[c] = better_variance[c] < 0 ? 0 : better_variance[c];
      }
    }
  }

  void moments_around(const double* pivots, Range channels, double* __restrict offsets,
                      double* __restrict mean, double* __restrict variance) const {
    const double per_element = 1 / static_cast<double>(args_.shape.per_channel());
    sums_.add_chunks(channels, offsets, variance);
    for (int64_t c = 0; c < channels.size(); ++c) {
      offsets[c] *= per_element;
      mean[c] = pivots[c] + offsets[c];
      variance[c] = variance[c] * per_element - offsets[c] * offsets[c];
    }
  }

  const BatchNormForward& args_;
  const Partition partition_;
  const T* const x_;
  const Formulas<A> formulas_;
  Table<double> means_;
  PartialSums sums_;
  Table<A> table_;
  bool streaming_ = false;
};

}  // namespace

void batch_norm_forward(Context& context, const BatchNormForward& args) {
  if (args.dtype == DType::kInt8) return void(Forward<int8_t>(context, args));
  visit_float_type(args.dtype, [&](auto element) { Forward<decltype(element)>(context, args); });
}

}  // namespace dnnl_norm::cpu
