// BatchNorm forward: the stats and apply phases.
#include "cpu/affine.h"
#include "cpu/kernels.h"
#include "cpu/map_loops.h"
#include "cpu/schedule.h"
#include "cpu/workspace.h"

namespace dnnl_norm::cpu {
namespace {

// Deviations from a pivot, in double.
template <class T>
struct Deviations {
  using S = Simd<double>;
  static constexpr int kRows = 1;

  const T* x;

  DN_INLINE void prefetch(int64_t index) const { cpu::prefetch(x, index); }

  template <class Count>
  DN_INLINE Pair<S> operator()(int64_t index, const S::Value* pivot, Count count) const {
    const S::Value deviation = S::load(x + index, count) - *pivot;
    return {deviation, deviation};
  }
};

template <class T, Activation kAct>
struct Apply {
  using S = Simd<Compute<T>>;
  static constexpr int kRows = kShift + 1;

  const T *x, *residual;
  T* y;
  uint8_t* workspace;
  Compute<T> slope;
  bool streaming;

  DN_INLINE void prefetch(int64_t index) const {
    cpu::prefetch(x, index);
    if (residual) cpu::prefetch(residual, index);
  }

  template <class Count>
  DN_INLINE void operator()(int64_t index, const typename S::Value* k, Count count) const {
    const auto z = preactivation<S>(S::load(x + index, count) - k[kCenter], k, residual, index, count);
    if constexpr (is_gated(kAct)) {
      if (workspace) write_bits<S::kLanes>(workspace, index, S::to_bits(gate<kAct, S>(z)), count);
    }
    S::store(y + index, activate<kAct, S>(z, slope), count, streaming);
  }
};

template <class T>
class Forward final : public Phases {
  using A = Compute<T>;

 public:
  Forward(Context& context, const BatchNormForward& args)
      : args_(args), partition_(args.shape, context.threads), x_(static_cast<const T*>(args.input)) {
    const int64_t numel = args.shape.numel();
    const bool computes_stats = !args.mean.data;
    if (computes_stats) {
      pivots_ = {context, partition_, 1};
      sums_ = {context, partition_};
    }
    if (args.output) {
      table_ = {context, partition_, kShift + 1};
      streaming_ = args.output != args.input && args.output != args.residual &&
                   should_stream(args.output, numel * sizeof(T), context.threads);
    }
    if (args.workspace) {
      std::fill(args.workspace + numel / 8, args.workspace + workspace_bytes(numel), 0);
    }
    run_phases(context, partition_, *this, computes_stats, args.output);
  }

  void prepare(Range channels) const override {
    Block<double> pivots;
    for (int64_t c = 0; c < channels.size(); ++c) {
      const double first = widen(x_[(channels.begin + c) * args_.shape.inner]);
      pivots[c] = std::isfinite(first) ? first : 0;
    }
    pivots_.set(0, channels, pivots);
  }

  void sum(Range channels, int64_t chunk) const override {
    if constexpr (sizeof(T) > 1) {
      sum_tile(Deviations<T>{x_}, partition_, pivots_, sums_, channels, chunk);
    }
  }

  void finish(Range channels) const override {
    Block<double> mean, variance;
    if (args_.mean.data) {
      load_channels(args_.mean, channels, mean);
      load_channels(args_.variance, channels, variance);
    } else {
      find_moments(channels, mean, variance);
      if (args_.running_mean.data) update_running(channels, mean, variance);
    }
    if (args_.stats) {
      std::copy_n(mean, channels.size(), args_.stats + channels.begin);
      std::copy_n(variance, channels.size(), args_.stats + args_.shape.channels + channels.begin);
    }
    if (args_.output) set_affine(table_, args_, channels, mean, variance);
  }

  void map(Range elements, int64_t ahead) const override {
    visit_activation(args_.activation, [&](auto tag) {
      if constexpr (sizeof(T) > 1 || tag() <= Activation::kLeakyRelu) {
        const Apply<T, tag()> apply{x_,
                                    static_cast<const T*>(args_.residual),
                                    static_cast<T*>(args_.output),
                                    args_.workspace,
                                    static_cast<A>(args_.slope),
                                    streaming_};
        map_run(apply, partition_, table_, elements, ahead);
      }
    });
  }

 private:
  // A channel's pivot is its first element. If that is an outlier, taking the variance from the
  // sums cancels; the channel is then summed again, around the mean that they gave.
  void find_moments(Range channels, double* __restrict mean, double* __restrict variance) const {
    constexpr double kMostCancellation = std::is_same_v<T, double> ? 0x1p8 : 0x1p16;
    const double per_element = 1 / static_cast<double>(args_.shape.per_channel());
    Block<double> pivots;
    for (int64_t c = 0; c < channels.size(); ++c) pivots[c] = pivots_.get(0, channels.begin + c);
    for (bool first_try = true;; first_try = false) {
      sums_.add_chunks(channels, mean, variance);
      int64_t cancelled = 0;
      for (int64_t c = 0; c < channels.size(); ++c) {
        const double offset = mean[c] * per_element;
        const double spread = variance[c] * per_element - offset * offset;
        const bool cancels = offset * offset > kMostCancellation * spread;
        mean[c] = pivots[c] + offset;
        variance[c] = spread < 0 ? 0 : spread;
        pivots[c] = cancels ? mean[c] : pivots[c];
        cancelled += cancels;
      }
      if (!cancelled || !first_try) return;
      pivots_.set(0, channels, pivots);
      for (int64_t chunk = 0; chunk < partition_.chunks; ++chunk) sum(channels, chunk);
    }
  }

  void update_running(Range channels, const double* mean, const double* variance) const {
    const auto update = [&](const ChannelVector& running, const double* batch, double factor) {
      Block<double> values;
      load_channels(running, channels, values);
      for (int64_t c = 0; c < channels.size(); ++c) {
        values[c] = moving_average(values[c], batch[c] * factor, args_.momentum);
      }
      store_channels(running, channels, values);
    };
    update(args_.running_mean, mean, 1);
    update(args_.running_variance, variance, unbiased(1, args_.shape.per_channel()));
  }

  const BatchNormForward& args_;
  const Partition partition_;
  const T* const x_;
  Table<double> pivots_;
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
