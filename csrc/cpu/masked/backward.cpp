// Masked BatchNorm backward: the gradient sums and gradient input phases.
#include "common/masked.h"
#include "cpu/kernels.h"
#include "cpu/masked/segments.h"

namespace dnnl_norm::cpu::masked {
namespace {

template <class T>
class Backward final : public Phases {
  using A = Compute<T>;
  using S = Simd<A>;
  using Table = Coefficients<A, 6>;
  using OfTile = typename Table::OfTile;

  // Gives g, the gradient at the activation's argument, for one segment after another.
  class Gradient {
   public:
    Gradient(const BatchNormBackward& args, const OfTile& k, Activator<A>& activator, bool reads_x)
        : gate_(args.activation),
          activates_(args.activation != kIdentity),
          x_(reads_x || activates_ ? static_cast<const T*>(args.input) : nullptr),
          dy_(static_cast<const T*>(args.grad_output)),
          residual_(static_cast<const T*>(args.residual)),
          k_(k),
          activator_(activator) {}

    DN_INLINE void prefetch(const Segment& at) const {
      masked::prefetch(x_, at);
      masked::prefetch(dy_, at);
      masked::prefetch(residual_, at);
    }

    DN_INLINE bool is_quick(const Segment& at) const { return gate_.serves && x_ && at.is_whole(); }

    // For a vector of such a segment: g, and (x - center) * unit.
    template <class Value>
    DN_INLINE std::pair<Value, Value> quick(int64_t i, const Value* k) const {
      const Value centered = S::load(x_ + i) - k[Table::kCenter];
      const Value g = gate_(Table::argument(centered, k, residual_, i), S::load(dy_ + i));
      return {g, centered * k[Table::kUnit]};
    }

    // Any other segment goes through this, and then through operator().
    DN_INLINE void start(const Segment& at) const {
      if (!activates_) return;
      for_each_vector<S>(at, [&](int j, auto count, auto keep) DN_LAMBDA {
        activator_.z[j / S::kLanes] = keep(k_.argument(x_, residual_, at, j, count));
        activator_.dy[j / S::kLanes] = keep(S::load(dy_ + at.index + j, count));
      });
      activator_.template run<true>(at.size);
    }

    template <class Count>
    DN_INLINE auto operator()(const Segment& at, int j, Count count) const {
      return activates_ ? activator_.z[j / S::kLanes] : S::load(dy_ + at.index + j, count);
    }

   private:
    const QuickGate<A> gate_;
    const bool activates_;
    const T *const x_, *const dy_, *const residual_;
    const OfTile& k_;
    Activator<A>& activator_;
  };

 public:
  Backward(Context& context, const BatchNormBackward& args)
      : args_(args), tiles_(context, args), table_(context, args) {
    for_each_block({0, args.shape.channels}, [&](Range channels) {
      Block<double> mean, variance;
      load_channels(args.mean, channels, mean);
      load_channels(args.variance, channels, variance);
      table_.set_affine(channels, mean, variance);
      for (int64_t c = 0; c < channels.size(); ++c) {
        table_[Table::kUnit][channels.begin + c] =
            static_cast<A>(inverse_std(variance[c], args.eps));
      }
    });
    tiles_.run(*this, args.needs_sums(), args.grad_input || args.grad_residual);
  }

  void sum(Range channels, int64_t chunk) override {
    const T* const x = static_cast<const T*>(args_.input);
    const OfTile k(table_, tiles_, channels, Table::kAlong);
    Activator<A> activator(args_);
    const Gradient gradient(args_, k, activator, true);
    ColumnTotals totals(tiles_, channels);
    const bool planar = tiles_.planar();
    tiles_.for_each_segment(channels, chunk, Pass::kSum, [&](const Segment& at) DN_LAMBDA {
      gradient.prefetch(at);
      if (!at.bits) return;
      if (gradient.is_quick(at)) {
        typename S::Value plain{}, scaled{};
        k.for_each_of_whole(at, planar, [&](int j, const auto& c) DN_LAMBDA {
          const auto [g, xhat] = gradient.quick(at.index + j, c);
          if (!planar) return totals.add<S>(at.column + j, g, g * xhat);
          plain += g, scaled = S::fma(g, xhat, scaled);
        });
        if (planar) totals.add<S>(at.column, plain, scaled);
        return;
      }
      gradient.start(at);
      for_each_vector<S>(at, [&](int j, auto count, auto keep) DN_LAMBDA {
        const auto g = keep(gradient(at, j, count));
        const auto xhat =
            x ? keep(k.centered(x, at, j, count) * k.row[Table::kUnit][at.column + j]) : g;
        totals.add<S>(at.column + j, g, g * xhat);
      });
    });
    totals.submit(tiles_, channels, chunk);
  }

  void finish(Range channels, bool) override {
    Block<double> mean, invstd, g = {}, g_xhat = {};
    load_channels(args_.mean, channels, mean);
    load_channels(args_.variance, channels, invstd);
    if (args_.needs_sums()) tiles_.add_chunks(channels, g, g_xhat);
    for (int64_t c = 0, at = channels.begin; at < channels.end; ++c, ++at) {
      invstd[c] = inverse_std(invstd[c], args_.eps);
      g_xhat[c] = sum_with_xhat<A>(g[c], g_xhat[c], mean[c], invstd[c]);
      const auto over_all = [&](int64_t row, double sum) {
        return args_.grad_means ? args_.grad_mean(row * args_.shape.channels + at)
                                : average(sum, tiles_.count());
      };
      const auto [along, offset] =
          make_projection<A>(mean[c], invstd[c], over_all(0, g[c]), over_all(1, g_xhat[c]));
      table_[Table::kAlong][at] = along;
      table_[Table::kOffset][at] = offset;
    }
    for (const auto& to : {args_.grad_bias, args_.shared_grad_bias})
      store_channels(to, channels, g);
    for (const auto& to : {args_.grad_weight, args_.shared_grad_weight}) {
      store_channels(to, channels, g_xhat);
    }
  }

  void map(Range channels, int64_t chunk) override {
    const T* const x = static_cast<const T*>(args_.input);
    T *const dx = static_cast<T*>(args_.grad_input), *const dz =
                                                         static_cast<T*>(args_.grad_residual);
    const bool streams_dx = tiles_.should_stream(dx, S::kLanes, sizeof(T));
    const bool streams_dz = tiles_.should_stream(dz, S::kLanes, sizeof(T)), frozen = args_.frozen;
    const OfTile k(table_, tiles_, channels);
    Activator<A> activator(args_);
    const Gradient gradient(args_, k, activator, !frozen);
    const bool planar = tiles_.planar();
    tiles_.for_each_segment(channels, chunk, Pass::kMap, [&](const Segment& at) DN_LAMBDA {
      gradient.prefetch(at);
      if (!at.bits) return clear(dx, at, streams_dx), clear(dz, at, streams_dz);
      if (gradient.is_quick(at) && dx && !frozen) {
        return k.for_each_of_whole(at, planar, [&](int j, const auto& c) DN_LAMBDA {
          const auto [g, xhat] = gradient.quick(at.index + j, c);
          const auto projected = g + S::fma(xhat, c[Table::kAlong], c[Table::kOffset]);
          if (dz) S::store(dz + at.index + j, g, Full{}, streams_dz);
          S::store(dx + at.index + j, projected * c[Table::kScale], Full{}, streams_dx);
        });
      }
      gradient.start(at);
      for_each_vector<S>(at, [&](int j, auto count, auto keep) DN_LAMBDA {
        const int64_t column = at.column + j;
        auto g = gradient(at, j, count);
        if (dz) S::store(dz + at.index + j, keep(g), count, streams_dz);
        if (!dx) return;
        if (!frozen) {
          const auto xhat = k.centered(x, at, j, count) * k.row[Table::kUnit][column];
          g += S::fma(xhat, k.row[Table::kAlong][column], k.row[Table::kOffset][column]);
        }
        S::store(dx + at.index + j, keep(g * k.row[Table::kScale][column]), count, streams_dx);
      });
    });
  }

 private:
  const BatchNormBackward& args_;
  Tiles tiles_;
  const Table table_;
};

}  // namespace

void backward(Context& context, const BatchNormBackward& args) {
  visit_float_type(args.dtype, [&](auto element) { Backward<decltype(element)>(context, args); });
}

}  // namespace dnnl_norm::cpu::masked
