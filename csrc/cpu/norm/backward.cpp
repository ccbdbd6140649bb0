// Backward: the gradient sums and gradient input phases.
#include <atomic>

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

// g, the gradient at the activation's argument, and x - center. kPlain loops serve the usual
// training step, with no residual, and so need no tests for what is absent. `Dy` is the
// compute type where `dy` holds the g that the sums have kept.
template <class T, class Act, bool kPlain, Masked kMasked, class Dy = T>
struct GradientTerms {
  using Element = T;
  using S = Simd<Compute<T>>;
  static constexpr int kRows = kSlope + 1;
  static constexpr bool kStaged = false;

  const Dy* dy;
  const T *x, *residual;  // `x` is null where its values do not matter.
  const uint8_t* workspace;
  Compute<T> slope;
  Selection<S, kMasked> selection;
  Compute<T>* kept = nullptr;  // Receives a costly activation's g, unless it is null.

  DN_INLINE void prefetch(int64_t index) const {
    cpu::prefetch(dy, index);
    if (kPlain || x) cpu::prefetch(x, index);
    // This saves Zen 3 a fifteenth of the time. With AVX-512, it has shown no gain.
    if (Act::kGated && kVectorBytes == 32) cpu::prefetch(workspace, index >> 3);
    if (Act::kNeedsArgument && !kPlain && residual) cpu::prefetch(residual, index);
    selection.prefetch(index);
  }

  template <class Count>
  DN_INLINE TwoValues<S> operator()(int64_t index, const typename S::Value* k, Count count) const {
    if constexpr (kMasked == Masked::kYes && kPlain) {  // Masking the loads is cheaper.
      const unsigned counts = read_bits(selection.bits, index);
      const unsigned open = Act::kGated ? counts & read_bits(workspace, index) : counts;
      return {S::load_where(open, dy + index, count),
              S::load_where(counts, x + index, count) - k[kCenter]};
    }
    auto g = S::load(dy + index, count);
    const auto centered = kPlain || x ? S::load(x + index, count) - k[kCenter] : S::broadcast(0);
    if constexpr (Act::kGated && !Act::kLeaks) {
      g = S::load_where(read_bits(workspace, index), dy + index, count);
    } else if constexpr (Act::kGated) {
      g = gated_gradient<true, S>(g, S::from_bits(read_bits(workspace, index), count), slope);
    } else if constexpr (Act::kNeedsArgument) {
      const auto z = !kPlain && residual
                         ? preactivation<S, true>(centered, k, residual, index, count)
                         : preactivation<S, false>(centered, k, residual, index, count);
      g = gradient_at<Act, ElementMath<T>>(g, z, k[kSlope]);
    }
    g = selection.keep(g, index, count);
    if constexpr (Act::kCostly) {
      if (kept) S::store(kept + index, g, count);
    }
    return {g, selection.keep(centered, index, count)};
  }
};

// The same for every staged activation.
template <class T, Masked kMasked>
struct StagedTerms {
  using Element = T;
  using S = Simd<Compute<T>>;
  static constexpr int kRows = kShift + 1;
  static constexpr bool kStaged = true;
  using Value = typename S::Value;

  FirstStage<T, true, kMasked> first;
  Compute<T>* kept;  // Receives g, unless it is null.
  mutable const Value* results = nullptr;
  Selection<S, kMasked> selection = first.selection;

  DN_INLINE auto first_stage() const { return first; }
  DN_INLINE StagedTerms last_stage(const Value* queue) const { return {first, kept, queue}; }

  DN_INLINE void prefetch(int64_t) const {}

  template <class Count>
  DN_INLINE TwoValues<S> operator()(int64_t index, const Value* k, Count count) const {
    const Value g = *results++;
    const Value centered =
        selection.keep(S::load(first.x + index, count) - k[kCenter], index, count);
    if (kept) S::store(kept + index, g, count);
    return {g, centered};
  }
};

// The terms of a learned slope's gradient. They follow the others while the tile is in cache.
template <class T, class Act>
struct SlopeTerms {
  using Element = T;
  using S = Simd<Compute<T>>;
  static constexpr int kRows = kShift + 1;
  static constexpr bool kStaged = false;

  const T *dy, *x, *residual;
  Selection<S, Masked::kMaybe> selection;

  DN_INLINE void prefetch(int64_t) const {}

  template <class Count>
  DN_INLINE TwoValues<S> operator()(int64_t index, const typename S::Value* k, Count count) const {
    const auto centered = S::load(x + index, count) - k[kCenter];
    const auto z = residual ? preactivation<S, true>(centered, k, residual, index, count)
                            : preactivation<S, false>(centered, k, residual, index, count);
    const auto term = Act::template slope_gradient<S>(S::load(dy + index, count), z);
    return {selection.keep(term, index, count), S::broadcast(0)};
  }
};

template <class Terms, bool kPlain, class T = typename Terms::Element>
struct GradientInput {
  using Element = T;
  using S = Simd<Compute<T>>;
  static constexpr int kRows = kOffset + 1;
  static constexpr bool kStaged = Terms::kStaged;
  using Value = typename S::Value;

  Terms terms;
  T *dx, *dresidual;
  bool frozen, streams_dx, streams_dresidual;
  bool streaming = streams_dx || streams_dresidual;

  DN_INLINE auto first_stage() const { return terms.first_stage(); }

  DN_INLINE GradientInput last_stage(const Value* queue) const {
    return {terms.last_stage(queue), dx, dresidual, frozen, streams_dx, streams_dresidual};
  }

  DN_INLINE void prefetch(int64_t index) const { terms.prefetch(index); }

  template <class Count>
  DN_INLINE Value gradient(const TwoValues<S>& from, const Value* k, int64_t index,
                           Count count) const {
    const auto [g, centered] = from;
    const Value result =
        !kPlain && frozen ? g * k[kScale]
                          : S::fma(centered, k[kCenteredScale], S::fma(g, k[kScale], k[kOffset]));
    return terms.selection.keep(result, index, count);
  }

  template <class Count>
  DN_INLINE void operator()(int64_t index, const Value* k, Count count) const {
    const TwoValues<S> from = terms(index, k, count);
    if (!kPlain && dresidual) S::store(dresidual + index, from.first, count, streams_dresidual);
    if (kPlain || dx) S::store(dx + index, gradient(from, k, index, count), count, streams_dx);
  }

  DN_INLINE void pair(int64_t index, const Value* k0, const Value* k1) const {
    const TwoValues<S> a = terms(index, k0, PairPart<T, 0>{}),
                       b = terms(index, k1, PairPart<T, 1>{});
    if (!kPlain && dresidual) S::store_pair(dresidual + index, a.first, b.first, streams_dresidual);
    if (!kPlain && !dx) return;
    S::store_pair(dx + index, gradient(a, k0, index, PairPart<T, 0>{}),
                  gradient(b, k1, index, PairPart<T, 1>{}), streams_dx);
  }
};

template <class T>
class Backward final : public Phases {
  using A = Compute<T>;

 public:
  Backward(Context& context, const NormBackward& args, const Whole& whole)
      : args_(args),
        cells_(whole.cells),
        partition_(args.shape, context.threads,
                   args.needs_sums() && (args.grad_input || args.grad_residual), args.group_size),
        table_(context, partition_, kOffset + 1),
        formulas_(args.activation),
        count_(count_positions(args)),
        kept_(place_to_keep(context)) {
    if (args.needs_sums()) sums_ = {context, partition_};
    if (args.grad_slopes.data) slope_sums_ = {context, partition_};
    const auto streams = [&](const void* output) {
      return output && output != args.grad_output && output != kept_ &&
             should_stream(output, whole.numel * sizeof(T), whole.threads);
    };
    streams_dx_ = streams(args.grad_input);
    streams_dresidual_ = streams(args.grad_residual);
    run_phases(context, partition_, *this, args.needs_sums(),
               args.grad_input || args.grad_residual);
    if (any_deferred_) add_deferred_terms(context);
  }

  int64_t element_bytes() const override { return sizeof(T); }

  void prepare(Range channels) const override {
    const Table<A> table = table_.around(channels.begin);
    Block<double> mean, variance;
    load_channels(args_.mean, channels, mean);
    if (needs_argument(args_.activation)) {
      load_channels(args_.variance, channels, variance);
      return set_affine(table, args_, channels, mean, variance);
    }
    Block<A> center;
    for (int64_t c = 0; c < channels.size(); ++c) center[c] = static_cast<A>(mean[c]);
    table.set(kCenter, channels, center);
  }

  void sum(Range channels, int64_t chunk, bool split_prefetch) const override {
    const bool plain = args_.input && !args_.residual;
    visit_terms</*kSummed=*/false>(
        args_.input, plain, channels.begin, [&](const auto& terms, auto) {
          sum_tile(terms, partition_, table_, sums_, channels, chunk, split_prefetch);
        });
    if (!args_.grad_slopes.data) return;
    Activations::visit(args_.activation, [&](auto act) {
      if constexpr (act.kLearned) {
        const SlopeTerms<T, decltype(act)> terms{elements(args_.grad_output),
                                                 elements(args_.input),
                                                 elements(args_.residual),
                                                 {args_.mask_bits}};
        sum_tile(terms, partition_, table_, slope_sums_, channels, chunk, false);
      }
    });
  }

  void finish(Range channels) const override {
    const bool pools = cells_ && args_.grad_means;
    Block<double> mean, invstd, g, g_xhat;
    for_each_block(channels, [&](Range block) {
      load_moments(block, mean, invstd);
      args_.needs_sums() ? finish_sums(block, mean, invstd, g, g_xhat) : prepare(block);
      if (args_.grad_input && !pools) set_coefficients(block, mean, invstd, g, g_xhat);
    });
    if (!pools) return;
    const int64_t size = args_.group_size;
    for (int64_t at = channels.begin / size; at < channels.end / size; ++at) {
      cells_->pool_gradient_sums(OneThread{}, at);
    }
    for_each_block(channels, [&](Range block) {
      load_moments(block, mean, invstd);
      set_coefficients(block, mean, invstd, g, g_xhat);
    });
  }

  void map(const Streams& elements, std::optional<Lookahead> ahead) const override {
    const bool reads_x = !args_.frozen || (needs_argument(args_.activation) && !kept_);
    T* const dresidual =
        kept_ == args_.grad_residual ? nullptr : static_cast<T*>(args_.grad_residual);
    const bool plain = !args_.frozen && (!args_.residual || kept_) && !dresidual;
    const int64_t channel = kInScratch && kept_ ? elements.first.begin / args_.shape.inner : 0;
    visit_terms</*kSummed=*/true>(
        reads_x ? args_.input : nullptr, plain, channel, [&](auto terms, auto is_plain) {
          const GradientInput<decltype(terms), is_plain()> gradient{
              terms,       static_cast<T*>(args_.grad_input),
              dresidual,   args_.frozen,
              streams_dx_, streams_dresidual_};
          map_streams(gradient, partition_, table_, elements,
                      ahead ? *ahead : Lookahead::near<T>(elements.count));
        });
  }

 private:
  static constexpr bool kInScratch = !std::is_same_v<T, A>;  // Where g is kept, if it is.

  static const T* elements(const void* data) { return static_cast<const T*>(data); }

  void load_moments(Range channels, double* mean, double* invstd) const {
    load_channels(args_.mean, channels, mean);
    load_channels(args_.variance, channels, invstd);
    for (int64_t c = 0; c < channels.size(); ++c) invstd[c] = inverse_std(invstd[c], args_.eps);
  }

  // Writes the parameters' gradients, and leaves the sums in `g` and `g_xhat`.
  void finish_sums(Range channels, const double* mean, const double* invstd, double* g,
                   double* g_xhat) const {
    if (args_.grad_slopes.data) {
      slope_sums_.add_chunks(channels, g, g_xhat);
      store_channels(args_.grad_slopes, channels, g);
    }
    sums_.add_chunks(channels, g, g_xhat);
    normalize_sums(channels, mean, invstd, g, g_xhat);
    store_channels(args_.grad_bias, channels, g);
    store_channels(args_.grad_weight, channels, g_xhat);
    store_channels(args_.shared_grad_bias, channels, g);
    store_channels(args_.shared_grad_weight, channels, g_xhat);
  }

  // From the given means, or else from those sums.
  void set_coefficients(Range channels, const double* mean, const double* invstd,
                        double* __restrict g, double* __restrict g_xhat) const {
    const int64_t count = channels.size();
    const Table<A> table = table_.around(channels.begin);
    Block<double> weight;
    Block<A> scale, centered_scale, offset;
    load_channels(args_.weight, channels, weight, 1);
    for (int64_t c = 0; c < count; ++c) {
      scale[c] = make_affine<A>(mean[c], invstd[c], weight[c], 0).scale;
      weight[c] = args_.weight_of_means(weight[c]);
    }
    table.set(kScale, channels, scale);
    if (args_.frozen) return;

    double per_element = 1 / divisor(count_);
    if (args_.grad_means) {
      std::copy_n(args_.grad_means + channels.begin, count, g);
      std::copy_n(args_.grad_means + args_.shape.channels + channels.begin, count, g_xhat);
      per_element = 1;
    }
    int64_t deferred = 0;
    for (int64_t c = 0; c < count; ++c) {
      g_xhat[c] *= per_element;
      deferred += defers_term<A>(invstd[c], weight[c], g_xhat[c]);
      const auto correction =
          make_correction<A>(mean[c], invstd[c], weight[c], g[c] * per_element, g_xhat[c]);
      centered_scale[c] = correction.centered_scale;
      offset[c] = correction.offset;
    }
    table.set(kCenteredScale, channels, centered_scale);
    table.set(kOffset, channels, offset);
    if (!args_.grad_means) std::copy_n(g_xhat, count, sums_.second(0) + channels.begin);
    if (deferred) any_deferred_.store(true, std::memory_order_relaxed);
  }

  // Where the sums can leave g, so that a costly activation's gradient is found only once. That is
  // one of the results, if its elements hold g exactly. Otherwise each task needs room for its
  // band, which pays only while that stays in cache.
  A* place_to_keep(Context& context) const {
    bool is_costly = false;
    Activations::visit(args_.activation, [&](auto act) { is_costly = act.kCostly; });
    if (!is_costly || !args_.needs_sums() || !args_.grad_input) return nullptr;
    if constexpr (kInScratch) {
      constexpr int64_t kLargestBand = 1 << 17;
      const bool fits = partition_.planar && partition_.by_channel && partition_.rows == 1 &&
                        band_elements() <= kLargestBand;
      return fits ? context.allocate<A>(partition_.tasks * band_elements()) : nullptr;
    } else {
      // The last vector of a ragged plane is read twice, and the result may be the incoming
      // gradient.
      if (partition_.planar && args_.shape.inner % kMaxLanes) return nullptr;
      return static_cast<A*>(args_.grad_residual ? args_.grad_residual : args_.grad_input);
    }
  }

  int64_t band_elements() const { return partition_.band * args_.shape.inner; }

  // Where g is kept for `channel` and the rest of its band, by the index of an element.
  A* kept_for(int64_t channel) const {
    if (!kInScratch || !kept_) return kept_;
    const auto [task, first] = partition_.band_of(channel);
    return kept_ + task * band_elements() - first * args_.shape.inner;
  }

  // Calls visit(terms, std::bool_constant<whether they are plain>) for the band of `channel`,
  // before or after the sums.
  template <bool kSummed, class Visit>
  void visit_terms(const void* input, bool plain, int64_t channel, Visit visit) const {
    const T *const x = elements(input), *const residual = elements(args_.residual);
    const uint8_t *const mask = args_.mask_bits, *const bits = args_.workspace;
    const auto slope = static_cast<A>(args_.slope);
    A* const kept = kept_for(channel);
    const auto with = [&](auto act, auto masked, const auto* dy) {
      using Dy = std::decay_t<decltype(*dy)>;
      // Given its bits, one gate that does not leak is like another.
      using Act = std::conditional_t<act.kGated && !act.kLeaks, Relu, decltype(act)>;
      // Only the commonest masked calls are worth plain loops of their own.
      constexpr bool kPlain = masked() == Masked::kNo ||
                              (!Act::kLeaks && !Act::kNeedsArgument && std::is_same_v<Dy, T>);
      if constexpr (kIsStaged<Act>) {
        visit(StagedTerms<T, masked()>{{x, residual, dy, formulas_.gradient, {mask}}, kept},
              std::false_type{});
      } else if (plain) {
        visit(
            GradientTerms<T, Act, kPlain, masked(), Dy>{dy, x, residual, bits, slope, {mask}, kept},
            std::bool_constant<kPlain>{});
      } else {
        visit(
            GradientTerms<T, Act, false, masked(), Dy>{dy, x, residual, bits, slope, {mask}, kept},
            std::false_type{});
      }
    };
    visit_masked(args_, [&](auto masked) {
      if constexpr (kSummed) {
        if (kept) return with(Identity{}, masked, kept);
      }
      Activations::visit(args_.activation,
                         [&](auto act) { with(act, masked, elements(args_.grad_output)); });
    });
  }

  // Turns the sums of g * (x - center) into those of g * xhat.
  void normalize_sums(Range channels, const double* mean, const double* invstd, const double* g,
                      double* sums) const {
    // Subnormal products lose digits, which matters if the typical one is near that size.
    const double least = args_.shape.per_channel() * double{std::numeric_limits<A>::min()};
    const auto left_range = [&](int64_t c) {
      const bool finite_terms = (g[c] - g[c] == 0) & (invstd[c] > 0);
      const bool overflowed = sums[c] - sums[c] != 0;
      const bool small_sum = std::abs(sums[c]) < least;
      const bool tiny = small_sum & (std::abs(g[c]) < least * invstd[c]);
      return finite_terms & (overflowed | (tiny & (g[c] != 0) & (invstd[c] > 16)));
    };
    int64_t suspects = 0;
    for (int64_t c = 0; c < channels.size(); ++c) suspects += left_range(c);
    if (!suspects || !args_.input) {
      for (int64_t c = 0; c < channels.size(); ++c) {
        sums[c] = normalized_sum<A>(g[c], sums[c], mean[c], invstd[c]);
      }
      return;
    }
    for (int64_t c = 0; c < channels.size(); ++c) {
      sums[c] = left_range(c) ? normalized_sum<A>(g[c], sum_slowly(channels.begin + c, invstd[c]),
                                                  mean[c], invstd[c], invstd[c])
                              : normalized_sum<A>(g[c], sums[c], mean[c], invstd[c]);
    }
  }

  // One channel's sum of g * (x - center) * unit, an element at a time and in double.
  __attribute__((cold)) double sum_slowly(int64_t channel, double unit) const {
    const Shape& shape = args_.shape;
    double sum = 0;
    visit_terms</*kSummed=*/true>(args_.input, false, channel, [&](const auto& terms, auto) {
      const Coefficients<Simd<A>, kSlope + 1> k([&](int row) {
        const bool is_set =
            row == kCenter || (row == kSlope ? is_learned : needs_argument)(args_.activation);
        return Simd<A>::broadcast(is_set ? table_.around(channel).get(row, channel) : 0);
      });
      for (int64_t n = 0; n < shape.per_channel(); ++n) {
        const int64_t i =
            (n / shape.inner * shape.channels + channel) * shape.inner + n % shape.inner;
        in_stages(terms, [&](const auto& stage) DN_LAMBDA {
          const auto result = stage(i, k.row, 1);
          if constexpr (!std::is_same_v<decltype(result), const Queued>) {
            sum += result.first[0] * (result.second[0] * unit);
          }
        });
      }
    });
    return sum;
  }

  __attribute__((cold)) void add_deferred_terms(Context& context) const {
    const Shape& shape = args_.shape;
    const double* const means =
        args_.grad_means ? args_.grad_means + shape.channels : sums_.second(0);
    const T* const x = static_cast<const T*>(args_.input);
    T* const dx = static_cast<T*>(args_.grad_input);
    run_tasks(context, partition_.tasks, [&](int task) {
      for_each_block(share(shape.channels, partition_.tasks, task), [&](Range block) {
        Block<double> mean, invstd, weight;
        load_moments(block, mean, invstd);
        load_channels(args_.weight, block, weight, 1);
        for (int64_t c = 0; c < block.size(); ++c) weight[c] = args_.weight_of_means(weight[c]);
        for (int64_t row = 0; row < shape.outer; ++row) {
          for (int64_t c = 0; c < block.size(); ++c) {
            const double mean_g_xhat = means[block.begin + c];
            if (!defers_term<A>(invstd[c], weight[c], mean_g_xhat)) continue;
            const int64_t first = (row * shape.channels + block.begin + c) * shape.inner;
            for (int64_t i = first; i < first + shape.inner; ++i) {
              if (!element_counts(args_.mask_bits, i)) continue;
              const double term =
                  deferred_term(widen(x[i]), mean[c], invstd[c], weight[c], mean_g_xhat);
              dx[i] = narrow<T>(static_cast<A>(widen(dx[i]) + term));
            }
          }
        }
      });
    });
  }

  const NormBackward& args_;
  const Cells* const cells_;
  const Partition partition_;
  const Table<A> table_;
  const Formulas<A> formulas_;
  const double count_;
  A* const kept_;
  PartialSums slope_sums_;
  PartialSums sums_;  // finish() leaves each channel's mean of g * xhat in second(0).
  mutable std::atomic<bool> any_deferred_ = false;
  bool streams_dx_, streams_dresidual_;
};

}  // namespace

void norm_backward(Context& context, const NormBackward& call) {
  NormBackward args = call;
  args.mask_bits = spread_mask(context, args);
  if (call.count) {
    double* const means = context.allocate<double>(2 * call.shape.channels);
    for (int64_t at = 0; at < 2 * call.shape.channels; ++at) means[at] = call.grad_mean(at);
    args.grad_means = means;
    args.count = nullptr;
  }
  if (args.workspace) {
    args.workspace = bits_in_order(context, args.workspace, args.order, args.shape.numel());
  }
  if (small_planes::serves(args)) return small_planes::backward(context, args);
  for_each_slab(context, args, [](Context& own, const NormBackward& part, const Whole& whole) {
    visit_float_type(part.dtype, [&](auto x) { Backward<decltype(x)>(own, part, whole); });
  });
}

}  // namespace dnnl_norm::cpu
