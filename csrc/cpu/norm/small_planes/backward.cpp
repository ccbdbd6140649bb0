#include <array>

#include "cpu/norm/channels.h"
#include "cpu/norm/small_planes/columns.h"
#include "cpu/norm/small_planes/small_planes.h"
#include "cpu/norm/workspace.h"
#include "cpu/streaming.h"

namespace dnnl_norm::cpu::small_planes {
namespace {

enum Parameter { kWeight, kBias, kSlopes, kParameters };
using Gradients = std::array<ParameterGradient, kParameters>;

template <class T, Walk kWalk>
class Backward {
  using A = Compute<T>;
  using S = Simd<A>;
  using Value = typename S::Value;

  struct Terms {
    Value g, xhat;
  };

  // The loops get their Terms from one of two sources, by a row's offset and a place in that row.
  // This one reads what find_terms has left.
  struct Found {
    const A *g, *xhat;
    int64_t pitch;

    template <class At, class Count>
    DN_INLINE Terms operator()(int64_t row, At at, Count) const {
      return {S::load(g + row + at.column), S::load(xhat + row + at.column)};
    }
    DN_INLINE void prefetch_next_tile(int64_t) const {}
  };

  // With nothing to widen and no activation, reading the tensors twice is quicker than a copy, by
  // up to a quarter. The bits are the same.
  struct Direct {
    const T *dy, *x;
    int64_t pitch, ahead;
    Coefficients<A> k;

    template <class At, class Count>
    DN_INLINE Terms operator()(int64_t row, At at, Count count) const {
      const int64_t i = row + at.column;
      return {S::load(dy + i, count), k.normalize(S::load(x + i, count), at)};
    }
    DN_INLINE void prefetch_next_tile(int64_t i) const {
      prefetch(dy, i + ahead), prefetch(x, i + ahead);
    }
  };

 public:
  Backward(const Tiling& tiling, const NormBackward& args, const Gradients& gradients,
           bool streaming, Arena& arena)
      : tiling_(tiling),
        args_(args),
        gradients_(gradients),
        streaming_(streaming),
        formulas_(args.activation),
        k_(tiling, arena),
        // An odd number of cache lines, so that a column's rows do not compete for one cache set.
        pitch_(round_up(tiling.most_columns(), kMaxLanes) | kMaxLanes),
        g_(arena.take<A>(tiling.rows * pitch_)),
        xhat_(arena.take<A>(tiling.rows * pitch_)),
        means_{arena.take<A>(pitch_), arena.take<A>(pitch_)},
        totals_(
            arena.take<double>(tiling.most_groups() * std::max<int64_t>(tiling.group_size, 2))) {
    for (A*& sums : job_sums_) sums = arena.take<A>(pitch_);
  }

  void run(const Job& job) const {
    k_.load_parameters(tiling_, args_, job, /*wants_bias=*/needs_argument(args_.activation));
    const Range samples = tiling_.first_samples(job), channels = tiling_.channels(job);
    const int64_t cells = samples.size() * channels.size();
    const int64_t entries = kWalk == Walk::kPlanes ? S::kLanes : tiling_.shape.inner;  // Of a cell.
    for (int parameter = 0; parameter < (args_.slopes.data ? kParameters : kSlopes); ++parameter) {
      std::fill_n(job_sums_[parameter], cells * entries + kMaxLanes, A(0));
    }
    tiling_.for_each_tile(job, [&](const Tile& tile, int64_t ahead) {
      k_.load_moments(args_, tile);
      k_.spread_moments(tiling_, tile, args_.eps);
      if constexpr (std::is_same_v<T, A>) {
        if (args_.activation == kIdentity && args_.input && !args_.grad_residual) {
          return finish(tile, Direct{static_cast<const T*>(args_.grad_output) + tile.start,
                                     static_cast<const T*>(args_.input) + tile.start, tiling_.width,
                                     ahead, k_});
        }
      }
      Activations::visit(args_.activation, [&](auto act) {
        // Activations that differ only in their formula, or in where their gate opens, share a
        // loop.
        using Gate = std::conditional_t<act.kGated && !act.kLeaks, Relu, decltype(act)>;
        find_terms<std::conditional_t<kIsStaged<Gate>, Costly, Gate>>(tile, ahead);
      });
      const Found found{g_, xhat_, pitch_};
      if (args_.grad_residual) {
        write(args_.grad_residual, tile, found,
              [](Terms terms, auto) DN_LAMBDA { return terms.g; });
      }
      finish(tile, found);
    });
    for (int parameter = 0; parameter < kParameters; ++parameter) {
      if (!gradients_[parameter].is_wanted()) continue;
      sum_spans(job_sums_[parameter], entries, cells, totals_);
      gradients_[parameter].collect(job.batch, samples, channels, totals_);
    }
  }

 private:
  // Fills `g_` and `xhat_`. Nothing reads the tile's tensors again, so a result may overwrite them.
  template <class Act>
  DN_NOINLINE void find_terms(const Tile& tile, int64_t ahead) const {
    const Coefficients<A> k = k_;
    const T *const x = static_cast<const T*>(args_.input), *const dy = static_cast<const T*>(
                                                               args_.grad_output);
    const T* const dx = streaming_ ? nullptr : static_cast<const T*>(args_.grad_input);
    [[maybe_unused]] const T* const residual = static_cast<const T*>(args_.residual);
    [[maybe_unused]] const uint8_t* const workspace = args_.workspace;
    [[maybe_unused]] const A slope = static_cast<A>(args_.slope);
    [[maybe_unused]] A *const slope_sums = job_sums_[kSlopes], *const dy_queue = means_[0];
    const Loops<A, kWalk> loops(tiling_, tile);
    for (int64_t row = 0; row < tiling_.rows; ++row) {
      const int64_t start = tile.start + row * tiling_.width;
      A *const g_row = g_ + row * pitch_, *const xhat_row = xhat_ + row * pitch_;
      loops.for_each([&](auto at, auto count) DN_LAMBDA {
        const int64_t column = at.column, i = start + column;
        prefetch(dy, i + ahead);
        if (x) prefetch(x, i + ahead);
        if (dx) prefetch(dx, i);
        const Value xhat = x ? k.normalize(S::load(x + i, count), at) : S::broadcast(0);
        Value g = S::load(dy + i, count);
        if constexpr (Act::kGated) {
          g = gated_gradient<Act::kLeaks, S>(g, S::from_bits(read_bits(workspace, i)), slope);
        } else if constexpr (Act::kNeedsArgument) {
          Value z = k.scale_and_shift(xhat, at);
          if (residual) z += S::load(residual + i, count);
          if constexpr (kIsStaged<Act>) {
            S::store(dy_queue + column, g);
            g = z;  // The formula turns it into g, once the row is complete.
          } else if constexpr (Act::kLearned) {
            at.add_to_channel(slope_sums, Act::template slope_gradient<S>(g, z), count);
            g = Act::template gradient<S>(g, z, at.of_channel(k.slope));
          } else {
            g = Act::template gradient<ElementMath<T>>(g, z);
          }
        }
        S::store(g_row + column, g), S::store(xhat_row + column, xhat);
      });
      if (kIsStaged<Act>) run_formula_on_row<A>(formulas_.gradient, g_row, dy_queue, tile.columns);
    }
  }

  template <class Source>
  void finish(const Tile& tile, const Source& source) const {
    if (args_.needs_sums()) sum(tile, source);
    if (args_.grad_input) write_grad_input(tile, source);
  }

  // Adds to the job's sums, and finds the two means that dx needs.
  template <class Source>
  DN_NOINLINE void sum(const Tile& tile, const Source source) const {
    const Loops<A, kWalk> loops(tiling_, tile);
    const int64_t pitch = source.pitch, end = kWalk == Walk::kRows ? tiling_.rows * pitch : pitch;
    const A* const weight = k_.weight;
    A *const bias_sums = job_sums_[kBias], *const weight_sums = job_sums_[kWeight];
    // Of g and of g * xhat, down the rows.
    const auto sum_rows = [&](auto at, auto count) DN_LAMBDA {
      const Terms first = source(0, at, count);
      Value sum_g = first.g, sum_g_xhat = first.g * first.xhat;
      for (int64_t row = pitch; row < end; row += pitch) {
        const Terms terms = source(row, at, count);
        sum_g += terms.g, sum_g_xhat = S::fma(terms.g, terms.xhat, sum_g_xhat);
      }
      return TwoSums<A>{sum_g, sum_g_xhat};
    };
    const auto keep_and_weigh = [&](auto at, TwoSums<A> sums, auto count) DN_LAMBDA {
      at.add_to_channel(bias_sums, sums.first, count);
      at.add_to_channel(weight_sums, sums.second, count);
      return TwoSums<A>{sums.first * at.of_channel(weight), sums.second * at.of_channel(weight)};
    };
    double* const sums[] = {totals_, totals_ + tile.groups.size()};
    if constexpr (kWalk == Walk::kPlanes) {
      loops.sum_planes(sums[0], sums[1], [&](auto at) DN_LAMBDA {
        return keep_and_weigh(at, loops.sum_along(at, loops.inner, sum_rows), Full{});
      });
    } else {
      loops.sum(means_, sums[0], sums[1], [&](auto at, auto count) DN_LAMBDA {
        return keep_and_weigh(at, sum_rows(at, count), count);
      });
    }
    for (int n = 0; n < 2; ++n)
      loops.spread(sums[n], -1.0 / (tiling_.rows * tiling_.span), means_[n]);
  }

  template <class Source>
  void write_grad_input(const Tile& tile, const Source& source) const {
    const A *const weight = k_.weight, *const invstd = k_.invstd;
    const A *const mean_g = means_[0], *const mean_g_xhat = means_[1];
    if (args_.frozen) {
      return write(args_.grad_input, tile, source, [=](Terms terms, auto at) DN_LAMBDA {
        return terms.g * (at.of_channel(weight) * at.of_group(invstd));
      });
    }
    write(args_.grad_input, tile, source, [=](Terms terms, auto at) DN_LAMBDA {
      const Value rest = S::fma(terms.g, at.of_channel(weight), at.of_group(mean_g));
      return S::fma(terms.xhat, at.of_group(mean_g_xhat), rest) * at.of_group(invstd);
    });
  }

  // Fills the tile of `tensor` with result(terms, place).
  template <class Source, class Result>
  DN_NOINLINE void write(void* tensor, const Tile& tile, const Source source,
                         const Result result) const {
    const Loops<A, kWalk> loops(tiling_, tile);
    const bool may_stream = streaming_ && tensor != args_.grad_output &&
                            reinterpret_cast<uintptr_t>(tensor) % 64 == 0 &&
                            loops.are_vectors_aligned();
    for (int64_t row = 0; row < tiling_.rows; ++row) {
      const int64_t start = tile.start + row * tiling_.width, first = row * source.pitch;
      T* const to = static_cast<T*>(tensor) + start;
      const bool streaming = may_stream && start % kMaxLanes == 0;
      loops.for_each([&](auto at, auto count) DN_LAMBDA {
        source.prefetch_next_tile(first + at.column);
        S::store(to + at.column, result(source(first, at, count), at), count, streaming);
      });
    }
  }

  const Tiling& tiling_;
  const NormBackward& args_;
  const Gradients& gradients_;
  const bool streaming_;
  const Formulas<A> formulas_;
  const Coefficients<A> k_;
  const int64_t pitch_;
  A *const g_, *const xhat_;  // The tile's rows, `pitch_` apart.
  // Minus the groups' means of g * weight and of g * weight * xhat, spread. Scratch until then.
  A* const means_[2];
  double* const totals_;      // Two for each group, or one for each channel.
  A* job_sums_[kParameters];  // See Place::add_to_channel.
};

}  // namespace

void backward(Context& context, const NormBackward& args) {
  const Tiling tiling(args, context.threads);
  const int64_t channels = args.shape.channels;
  const Gradients gradients{{{context, args.grad_weight, channels, tiling.batches},
                             {context, args.grad_bias, channels, tiling.batches},
                             {context, args.grad_slopes, channels, tiling.batches}}};
  visit_float_type(args.dtype, [&](auto element) {
    const bool streaming =
        should_stream(args.grad_input, args.shape.numel() * sizeof(element), context.threads);
    run_workers<Backward, decltype(element)>(context, tiling, args, gradients, streaming);
  });
  for (const ParameterGradient& gradient : gradients) gradient.finish();
}

}  // namespace dnnl_norm::cpu::small_planes
