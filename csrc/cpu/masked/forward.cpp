// Masked BatchNorm forward: the stats and apply phases.
#include "common/masked.h"
#include "cpu/kernels.h"
#include "cpu/masked/segments.h"

namespace dnnl_norm::cpu::masked {
namespace {

template <class T>
class Forward final : public Phases {
  using A = Compute<T>;
  using S = Simd<A>;
  using Table = Coefficients<A, 3>;

 public:
  Forward(Context& context, const BatchNormForward& args)
      : args_(args),
        x_(static_cast<const T*>(args.input)),
        tiles_(context, args),
        table_(context, args) {
    if (args.count) *args.count = tiles_.count();
    if (args.mean.data) {
      tiles_.run(*this, 0, args.output);
      return;
    }
    pivots_ = context.allocate<double>(args.shape.channels);
    for (int64_t c = 0; c < args.shape.channels; ++c) {
      const double value = tiles_.count() ? widen(x_[tiles_.first_counted(c)]) : 0;
      pivots_[c] = std::isfinite(value) ? value : 0;
    }
    // Sums in double have digits to spare for an outlying pivot, unless the elements are doubles.
    tiles_.run(*this, std::is_same_v<T, double> ? 2 : 1, args.output);
  }

  void sum(Range channels, int64_t chunk) override {
    using D = Simd<double>;
    const T* const x = x_;
    Columns<double> pivots;
    pivots.fill(tiles_, channels, pivots_);
    ColumnTotals totals(tiles_, channels);
    const bool planar = tiles_.planar();
    tiles_.for_each_segment(channels, chunk, Pass::kSum, [&](const Segment& at) DN_LAMBDA {
      prefetch(x, at);
      if (!at.bits) return;
      if (planar && at.is_whole()) {
        const D::Value pivot = pivots[at.column];
        D::Value sums[2] = {}, squares[2] = {};
#pragma GCC unroll 16
        for (int n = 0; n < kSegment / D::kLanes; ++n) {
          const auto deviation = D::load(x + at.index + n * D::kLanes) - pivot;
          sums[n % 2] += deviation;
          squares[n % 2] = D::fma(deviation, deviation, squares[n % 2]);
        }
        return totals.add<D>(at.column, sums[0] + sums[1], squares[0] + squares[1]);
      }
      for_each_vector<D>(at, [&](int j, auto count, auto keep) DN_LAMBDA {
        const auto deviation = keep(D::load(x + at.index + j, count) - pivots[at.column + j]);
        totals.add<D>(at.column + j, deviation, deviation * deviation);
      });
    });
    totals.submit(tiles_, channels, chunk);
  }

  void finish(Range channels, bool last) override {
    Block<double> mean, variance;
    if (args_.mean.data) {
      load_channels(args_.mean, channels, mean);
      load_channels(args_.variance, channels, variance);
    } else {
      tiles_.add_chunks(channels, mean, variance);
      for (int64_t c = 0; c < channels.size(); ++c) {
        double& pivot = pivots_[channels.begin + c];
        const double offset = average(mean[c], tiles_.count());
        const double spread = average(variance[c], tiles_.count()) - offset * offset;
        mean[c] = pivot + offset;
        variance[c] = spread < 0 ? 0 : spread;
        if (std::isfinite(mean[c])) pivot = mean[c];
      }
    }
    if (!last) return;
    if (args_.stats) {
      std::copy_n(mean, channels.size(), args_.stats + channels.begin);
      std::copy_n(variance, channels.size(), args_.stats + args_.shape.channels + channels.begin);
    }
    table_.set_affine(channels, mean, variance);
  }

  void map(Range channels, int64_t chunk) override {
    const T *const x = x_, *const residual = static_cast<const T*>(args_.residual);
    T* const y = static_cast<T*>(args_.output);
    const bool streaming = tiles_.should_stream(y, S::kLanes, sizeof(T));
    const bool activates = args_.activation != kIdentity;
    const typename Table::OfTile k(table_, tiles_, channels);
    Activator<A> activator(args_);
    const QuickGate<A> gate(args_.activation);
    const bool planar = tiles_.planar();
    tiles_.for_each_segment(channels, chunk, Pass::kMap, [&](const Segment& at) DN_LAMBDA {
      prefetch(x, at);
      prefetch(residual, at);
      if (!at.bits) return clear(y, at, streaming);
      if (gate.serves && at.is_whole()) {
        return k.for_each_of_whole(at, planar, [&](int j, const auto& c) DN_LAMBDA {
          const int64_t i = at.index + j;
          const auto z = Table::argument(S::load(x + i) - c[Table::kCenter], c, residual, i);
          S::store(y + i, gate(z, z), Full{}, streaming);
        });
      }
      if (activates) {
        for_each_vector<S>(at, [&](int j, auto count, auto keep) DN_LAMBDA {
          activator.z[j / S::kLanes] = keep(k.argument(x, residual, at, j, count));
        });
        activator.template run<false>(at.size);
      }
      for_each_vector<S>(at, [&](int j, auto count, auto keep) DN_LAMBDA {
        const auto result =
            activates ? activator.z[j / S::kLanes] : k.argument(x, residual, at, j, count);
        S::store(y + at.index + j, keep(result), count, streaming);
      });
    });
  }

 private:
  const BatchNormForward& args_;
  const T* const x_;
  Tiles tiles_;
  const Table table_;
  double* pivots_ = nullptr;
};

}  // namespace

void forward(Context& context, const BatchNormForward& args) {
  visit_float_type(args.dtype, [&](auto element) { Forward<decltype(element)>(context, args); });
}

}  // namespace dnnl_norm::cpu::masked
