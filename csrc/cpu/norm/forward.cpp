// Forward: the stats and apply phases.
#include <array>

#include "cpu/kernels.h"
#include "cpu/norm/affine.h"
#include "cpu/norm/map_loops.h"
#include "cpu/norm/schedule.h"
#include "cpu/norm/slabs.h"
#include "cpu/norm/small_planes/small_planes.h"
#include "cpu/norm/workspace.h"
#include "cpu/streaming.h"

namespace dnnl_norm::cpu {
namespace {

// Deviations from a pivot, in precision A.
template <class T, class A, Masked kMasked>
struct Deviations {
  using Element = T;
  using S = Simd<A>;
  static constexpr int kRows = 1;
  static constexpr bool kStaged = false;

  const T* x;
  Selection<S, kMasked> selection;

  DN_INLINE void prefetch(int64_t index) const {
    cpu::prefetch(x, index);
    selection.prefetch(index);
  }

  template <class Count>
  DN_INLINE TwoValues<S> operator()(int64_t index, const typename S::Value* pivot,
                                    Count count) const {
    const auto deviation = selection.keep(S::load(x + index, count) - *pivot, index, count);
    return {deviation, deviation};
  }
};

template <class T, class Act, bool kResidual, Masked kMasked>
struct Apply {
  using Element = T;
  using S = Simd<Compute<T>>;
  static constexpr int kRows = kSlope + 1;
  static constexpr bool kStaged = false;
  using Value = typename S::Value;

  const T *x, *residual;
  T* y;
  uint8_t* workspace;
  Compute<T> slope;
  bool streaming;
  Selection<S, kMasked> selection;

  DN_INLINE void prefetch(int64_t index) const {
    cpu::prefetch(x, index);
    if (kResidual) cpu::prefetch(residual, index);
    selection.prefetch(index);
  }

  template <class Count>
  DN_INLINE Value argument(int64_t index, const Value* k, Count count) const {
    const auto centered = S::load(x + index, count) - k[kCenter];
    return selection.keep(preactivation<S, kResidual>(centered, k, residual, index, count), index,
                          count);
  }

  DN_INLINE Value activate(Value z, const Value* k) const {
    if constexpr (Act::kLearned) {
      return Act::template value<S>(z, k[kSlope]);
    } else {
      return Act::template value<ElementMath<T>>(z, slope);
    }
  }

  template <class Count>
  DN_INLINE void operator()(int64_t index, const Value* k, Count count) const {
    const auto z = argument(index, k, count);
    const auto result = activate(z, k);  // First, so that the gate is found once.
    if constexpr (Act::kGated) {
      if (workspace)
        write_bits<S::kLanes>(workspace, index, S::to_bits(Act::template gate<S>(z)), count);
    }
    S::store(y + index, result, count, streaming);
  }

  DN_INLINE void pair(int64_t index, const Value* k0, const Value* k1) const {
    const auto z0 = argument(index, k0, PairPart<T, 0>{}),
               z1 = argument(index, k1, PairPart<T, 1>{});
    const auto first = activate(z0, k0), second = activate(z1, k1);
    if constexpr (Act::kGated) {
      const unsigned bits =
          S::template pair_to_bits<T>(Act::template gate<S>(z0), Act::template gate<S>(z1));
      if (workspace) write_bits<2 * S::kLanes>(workspace, index, bits, Full{});
    }
    S::store_pair(y + index, first, second, streaming);
  }
};

// For every staged activation.
template <class T, Masked kMasked>
struct StagedApply {
  using Element = T;
  using S = Simd<Compute<T>>;
  static constexpr int kRows = kShift + 1;
  static constexpr bool kStaged = true;
  using Value = typename S::Value;

  FirstStage<T, false, kMasked> first;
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
  Forward(Context& context, const NormForward& args, const Whole& whole)
      : args_(args),
        cells_(whole.cells),
        partition_(args.shape, context.threads, !args.mean.data && args.output, args.group_size),
        x_(static_cast<const T*>(args.input)),
        formulas_(args.activation),
        count_(count_positions(args)),
        momentum_(args.counter.momentum(args.momentum)) {
    const bool computes_stats = !args.mean.data;
    if (computes_stats) {
      means_ = {context, partition_, 1};
      sums_ = {context, partition_};
      const int64_t outer = args.shape.outer, inner = args.shape.inner;
      samples_ = {counted_element(args, 0), counted_element(args, outer / 2 * inner + inner / 2),
                  counted_element(args, (outer - 1) * inner + inner * 2 / 3)};
    }
    table_ = {context, partition_, kSlope + 1};
    streaming_ = args.output != args.input && args.output != args.residual &&
                 should_stream(args.output, whole.numel * sizeof(T), whole.threads);
    run_phases(context, partition_, *this, computes_stats, args.output);
    if (args.count) *args.count = count_;
    if (!args.mask || is_counted(count_)) args.counter.advance();
  }

  int64_t element_bytes() const override { return sizeof(T); }

  // A channel's pivot is the median of three of its elements, so that it is seldom an outlier.
  void prepare(Range channels) const override {
    const int64_t inner = args_.shape.inner;
    const T* const x = x_ + channels.begin * inner;
    const T *const first = x + samples_[0], *const middle = x + samples_[1],
                   *const last = x + samples_[2];
    Block<A> pivots;
    const auto choose = [&](int64_t step) DN_LAMBDA {
      for (int64_t c = 0; c < channels.size(); ++c) {
        const A a = widen(first[c * step]), b = widen(middle[c * step]), z = widen(last[c * step]);
        const A median = std::max(std::min(a, b), std::min(std::max(a, b), z));
        pivots[c] = median - median == 0 ? median : 0;
      }
    };
    inner == 1 ? choose(1) : choose(inner);
    if (count_ == 0) std::fill_n(pivots, channels.size(), A(0));
    table_.around(channels.begin).set(kCenter, channels, pivots);
  }

  void sum(Range channels, int64_t chunk, bool split_prefetch) const override {
    if constexpr (sizeof(T) > 1) {
      visit_masked(args_, [&](auto masked) {
        const Deviations<T, A, masked()> terms{x_, {args_.mask_bits}};
        sum_tile(terms, partition_, table_, sums_, channels, chunk, split_prefetch);
      });
    }
  }

  void finish(Range channels) const override {
    if (!cells_ || args_.mean.data) {
      return for_each_block(channels, [&](Range block) { finish_block(block); });
    }
    double *const mean = cells_->row(Cells::kMean), *const variance = cells_->row(Cells::kVariance);
    for_each_block(channels, [&](Range block) {
      find_moments(block, mean + block.begin, variance + block.begin);
    });
    const int64_t size = args_.group_size;
    for (int64_t at = channels.begin / size; at < channels.end / size; ++at)
      cells_->pool_moments(OneThread{}, at);
    for_each_block(channels, [&](Range block) {
      set_affine(table_.around(block.begin), args_, block, mean + block.begin,
                 variance + block.begin);
    });
  }

  void map(const Streams& elements, std::optional<Lookahead> ahead) const override {
    const Lookahead lookahead = ahead ? *ahead : Lookahead::near<T>(elements.count);
    const auto* const residual = static_cast<const T*>(args_.residual);
    T* const y = static_cast<T*>(args_.output);
    const auto run = [&](const auto& map) {
      map_streams(map, partition_, table_, elements, lookahead);
    };
    const uint8_t* const mask = args_.mask_bits;
    const auto with = [&](auto act, auto masked) {
      using Act = decltype(act);
      if constexpr (sizeof(T) == 1 && (!Act::kTakesInt8 || masked() == Masked::kYes)) {
        throw std::invalid_argument("this activation has no int8 kernel");
      } else if constexpr (kIsStaged<Act>) {
        run(StagedApply<T, masked()>{
            {x_, residual, nullptr, formulas_.value, {mask}}, y, streaming_});
      } else if (const auto slope = static_cast<A>(args_.slope); residual) {
        run(Apply<T, Act, true, masked()>{
            x_, residual, y, args_.workspace, slope, streaming_, {mask}});
      } else {
        run(Apply<T, Act, false, masked()>{
            x_, residual, y, args_.workspace, slope, streaming_, {mask}});
      }
    };
    Activations::visit(args_.activation, [&](auto act) {
      visit_masked(args_, [&](auto masked) { with(act, masked); });
    });
  }

 private:
  void finish_block(Range channels) const {
    Block<double> mean, variance;
    if (args_.mean.data) {
      load_channels(args_.mean, channels, mean);
      load_channels(args_.variance, channels, variance);
    } else {
      find_moments(channels, mean, variance);
      if (args_.running_mean.data && updates_running(count_)) {
        update_running(args_.running_mean, channels, mean, 1, momentum_);
        update_running(args_.running_variance, channels, variance, unbiased(1, count_), momentum_);
      }
    }
    if (args_.stats) {
      std::copy_n(mean, channels.size(), args_.stats + channels.begin);
      std::copy_n(variance, channels.size(), args_.stats + args_.shape.channels + channels.begin);
    }
    if (args_.output) set_affine(table_.around(channels.begin), args_, channels, mean, variance);
  }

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
        sum_tile(Deviations<T, double, Masked::kMaybe>{x_, {args_.mask_bits}}, partition_, means_,
                 sums_, channels, chunk, false);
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
    const double per_element = 1 / divisor(count_);
    sums_.add_chunks(channels, offsets, variance);
    for (int64_t c = 0; c < channels.size(); ++c) {
      offsets[c] *= per_element;
      mean[c] = pivots[c] + offsets[c];
      variance[c] = variance[c] * per_element - offsets[c] * offsets[c];
    }
  }

  const NormForward& args_;
  const Cells* const cells_;
  const Partition partition_;
  const T* const x_;
  const Formulas<A> formulas_;
  const double count_, momentum_;
  std::array<int64_t, 3> samples_{};  // Where the first channel has the elements for its pivot.
  Table<double> means_;
  PartialSums sums_;
  Table<A> table_;
  bool streaming_ = false;
};

}  // namespace

void norm_forward(Context& context, const NormForward& call) {
  NormForward args = call;
  args.mask_bits = spread_mask(context, args);
  if (const int64_t numel = args.shape.numel(); args.workspace) {
    args.workspace[numel / 8] = 0;  // For the bits that belong to no element.
    write(args.workspace + ceil_div(numel, 8), args.order_tag);
  }
  if (small_planes::serves(args)) return small_planes::forward(context, args);
  for_each_slab(context, args, [](Context& own, const NormForward& part, const Whole& whole) {
    if (part.dtype == DType::kInt8) return void(Forward<int8_t>(own, part, whole));
    visit_float_type(part.dtype, [&](auto x) { Forward<decltype(x)>(own, part, whole); });
  });
}

}  // namespace dnnl_norm::cpu
