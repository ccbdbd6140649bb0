// BatchNorm backward: the gradient sums and gradient input phases.
#include "cpu/batch_norm/affine.h"
#include "cpu/batch_norm/map_loops.h"
#include "cpu/batch_norm/schedule.h"
#include "cpu/batch_norm/workspace.h"
#include "cpu/kernels.h"
#include "cpu/streaming.h"

namespace dnnl_norm::cpu {
namespace {

// g, the gradient at the activation's argument, and x - center. kPlain loops serve the usual
// training step, with no residual, and so need no tests for what is absent.
template <class T, Activation kAct, bool kPlain>
struct GradientTerms {
  using Element = T;
  using S = Simd<Compute<T>>;
  static constexpr int kRows = kShift + 1;

  const T *dy, *x, *residual;  // `x` is null where its values do not matter.
  const uint8_t* workspace;
  Compute<T> slope;

  DN_INLINE void prefetch(int64_t index) const {
    cpu::prefetch(dy, index);
    if (kPlain || x) cpu::prefetch(x, index);
    // This saves Zen 3 a fifteenth of the time. With AVX-512, it has shown no gain.
    if (is_gated(kAct) && kVectorBytes == 32) cpu::prefetch(workspace, index >> 3);
    if (is_smooth(kAct) && !kPlain && residual) cpu::prefetch(residual, index);
  }

  template <class Count>
  DN_INLINE TwoValues<S> operator()(int64_t index, const typename S::Value* k, Count count) const {
    auto g = S::load(dy + index, count);
    const auto centered = kPlain || x ? S::load(x + index, count) - k[kCenter] : S::broadcast(0);
    if constexpr (kAct == Activation::kRelu) {
      g = S::load_where(read_bits(workspace, index), dy + index, count);
    } else if constexpr (is_gated(kAct)) {
      g = gated_gradient<kAct, S>(g, S::from_bits(read_bits(workspace, index), count), slope);
    } else if constexpr (is_smooth(kAct)) {
      const auto z = !kPlain && residual
                         ? preactivation<S, true>(centered, k, residual, index, count)
                         : preactivation<S, false>(centered, k, residual, index, count);
      g = smooth_gradient<kAct, S>(g, z);
    }
    return {g, centered};
  }
};

template <class T, Activation kAct, bool kPlain>
struct GradientInput {
  using Element = T;
  using S = Simd<Compute<T>>;
  static constexpr int kRows = kOffset + 1;
  using Value = typename S::Value;

  GradientTerms<T, kAct, kPlain> terms;
  T *dx, *dresidual;
  bool frozen, streaming;

  DN_INLINE void prefetch(int64_t index) const { terms.prefetch(index); }

  DN_INLINE Value gradient(const TwoValues<S>& from, const Value* k) const {
    const auto [g, centered] = from;
    if (!kPlain && frozen) return g * k[kScale];
    return S::fma(centered, k[kTilt], S::fma(g, k[kScale], k[kOffset]));
  }

  template <class Count>
  DN_INLINE void operator()(int64_t index, const Value* k, Count count) const {
    const TwoValues<S> from = terms(index, k, count);
    if (!kPlain && dresidual) S::store(dresidual + index, from.first, count, streaming);
    if (kPlain || dx) S::store(dx + index, gradient(from, k), count, streaming);
  }

  DN_INLINE void pair(int64_t index, const Value* k0, const Value* k1) const {
    const TwoValues<S> a = terms(index, k0, PairPart<T, 0>{}),
                       b = terms(index, k1, PairPart<T, 1>{});
    if (!kPlain && dresidual) S::store_pair(dresidual + index, a.first, b.first, streaming);
    if (kPlain || dx) S::store_pair(dx + index, gradient(a, k0), gradient(b, k1), streaming);
  }
};

template <class T>
class Backward final : public Phases {
  using A = Compute<T>;

 public:
  Backward(Context& context, const BatchNormBackward& args)
      : args_(args),
        partition_(args.shape, context.threads,
                   args.needs_sums() && (args.grad_input || args.grad_residual)),
        table_(context, partition_, kOffset + 1) {
    if (args.needs_sums()) sums_ = {context, partition_};
    const auto streams = [&](const void* output) {
      return should_stream(output, args.shape.numel() * sizeof(T), context.threads);
    };
    streaming_ = args.grad_input != args.grad_output && streams(args.grad_input) &&
                 streams(args.grad_residual);
    run_phases(context, partition_, *this, args.needs_sums(),
               args.grad_input || args.grad_residual);
  }

  int64_t element_bytes() const override { return sizeof(T); }

  void prepare(Range channels) const override {
    Block<double> mean, variance;
    load_channels(args_.mean, channels, mean);
    if (is_smooth(args_.activation)) {
      load_channels(args_.variance, channels, variance);
      return set_affine(table_, args_, channels, mean, variance);
    }
    Block<A> center;
    for (int64_t c = 0; c < channels.size(); ++c) center[c] = static_cast<A>(mean[c]);
    table_.set(kCenter, channels, center);
  }

  void sum(Range channels, int64_t chunk, bool split_prefetch) const override {
    visit_terms(args_.input, args_.input && !args_.residual, [&](const auto& terms) {
      sum_tile(terms, partition_, table_, sums_, channels, chunk, split_prefetch);
    });
  }

  void finish(Range channels) const override {
    const int64_t count = channels.size();
    Block<double> mean, invstd, g, g_xhat;
    load_channels(args_.mean, channels, mean);
    load_channels(args_.variance, channels, invstd);
    for (int64_t c = 0; c < count; ++c) invstd[c] = inverse_std(invstd[c], args_.eps);
    if (args_.needs_sums()) {
      sums_.add_chunks(channels, g, g_xhat);
      for (int64_t c = 0; c < count; ++c) {
        g_xhat[c] = normalized_sum<A>(g[c], g_xhat[c], mean[c], invstd[c]);
      }
      store_channels(args_.grad_bias, channels, g);
      store_channels(args_.grad_weight, channels, g_xhat);
    } else {
      prepare(channels);
    }
    if (!args_.grad_input) return;

    Block<double> weight;
    Block<A> scale, tilt, offset;
    load_channels(args_.weight, channels, weight, 1);
    for (int64_t c = 0; c < count; ++c) {
      scale[c] = make_affine<A>(mean[c], invstd[c], weight[c], 0).scale;
    }
    table_.set(kScale, channels, scale);
    if (args_.frozen) return;

    double per_element = 1 / static_cast<double>(args_.shape.per_channel());
    if (args_.grad_means) {
      std::copy_n(args_.grad_means + channels.begin, count, g);
      std::copy_n(args_.grad_means + args_.shape.channels + channels.begin, count, g_xhat);
      per_element = 1;
    }
    for (int64_t c = 0; c < count; ++c) {
      const auto correction = make_correction<A>(mean[c], invstd[c], weight[c], g[c] * per_element,
                                                 g_xhat[c] * per_element);
      tilt[c] = correction.tilt;
      offset[c] = correction.offset;
    }
    table_.set(kTilt, channels, tilt);
    table_.set(kOffset, channels, offset);
  }

  void map(const Streams& elements, std::optional<Lookahead> ahead) const override {
    const bool reads_x = !args_.frozen || is_smooth(args_.activation);
    const bool plain = !args_.frozen && !args_.residual && !args_.grad_residual;
    visit_terms(reads_x ? args_.input : nullptr, plain, [&](const auto& terms) {
      map_with(terms, elements, ahead ? *ahead : Lookahead::near<T>(elements.count));
    });
  }

 private:
  template <class Visit>
  void visit_terms(const void* x, bool plain, Visit visit) const {
    visit_activation(args_.activation, [&](auto tag) {
      const auto with = [&](auto is_plain) {
        visit(GradientTerms<T, backward_activation(decltype(tag)::value), is_plain()>{
            static_cast<const T*>(args_.grad_output), static_cast<const T*>(x),
            static_cast<const T*>(args_.residual), args_.workspace, static_cast<A>(args_.slope)});
      };
      plain ? with(std::true_type{}) : with(std::false_type{});
    });
  }

  template <Activation kAct, bool kPlain>
  void map_with(const GradientTerms<T, kAct, kPlain>& terms, const Streams& elements,
                Lookahead ahead) const {
    const GradientInput<T, kAct, kPlain> gradient{terms, static_cast<T*>(args_.grad_input),
                                                  static_cast<T*>(args_.grad_residual),
                                                  args_.frozen, streaming_};
    map_streams(gradient, partition_, table_, elements, ahead);
  }

  const BatchNormBackward& args_;
  const Partition partition_;
  const Table<A> table_;
  PartialSums sums_;
  bool streaming_;
};

}  // namespace

void batch_norm_backward(Context& context, const BatchNormBackward& args) {
  visit_float_type(args.dtype, [&](auto element) { Backward<decltype(element)>(context, args); });
}

}  // namespace dnnl_norm::cpu
