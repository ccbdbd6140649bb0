#include "cpu/norm/small_planes/columns.h"
#include "cpu/norm/small_planes/small_planes.h"
#include "cpu/norm/workspace.h"
#include "cpu/streaming.h"

namespace dnnl_norm::cpu::small_planes {
namespace {

// Writes bits one after another to an array that has four bytes to spare.
class BitWriter {
 public:
  explicit BitWriter(uint8_t* to) : to_(to) {}

  DN_INLINE void append(unsigned bits, int count) {
    const uint32_t word = pending_ | (bits & ((1u << count) - 1)) << filled_;
    write(to_, word);
    const int bytes = count % 8 ? (filled_ + count) / 8 : count / 8;
    to_ += bytes, pending_ = word >> 8 * bytes;
    if (count % 8) filled_ = (filled_ + count) % 8;
  }

 private:
  uint8_t* to_;
  uint32_t pending_ = 0;  // The bits of the byte at `to_` so far, and how many there are.
  int filled_ = 0;
};

template <class T, Walk kWalk>
class Forward {
  using A = Compute<T>;
  using S = Simd<A>;
  using Value = typename S::Value;

 public:
  Forward(const Tiling& tiling, const NormForward& args, bool streaming, Arena& arena)
      : tiling_(tiling),
        args_(args),
        streaming_(streaming),
        formulas_(args.activation),
        k_(tiling, arena),
        scratch_{arena.take<A>(tiling.most_columns()), arena.take<A>(tiling.most_columns())},
        offsets_(arena.take<double>(tiling.most_groups())),
        bits_(arena.take<uint8_t>(tiling.most_columns() / 8)) {}

  void run(const Job& job) const {
    k_.load_parameters(tiling_, args_, job, /*wants_bias=*/true);
    tiling_.for_each_tile(job, [&](const Tile& tile, int64_t ahead) {
      args_.mean.data ? k_.load_moments(args_, tile) : find_moments(tile);
      if (args_.stats) {
        double* const means = args_.stats + tile.groups.begin;
        std::copy_n(k_.mean, tile.groups.size(), means);
        std::copy_n(k_.variance, tile.groups.size(),
                    means + tiling_.shape.samples * tiling_.groups);
      }
      if (!args_.output) return;
      k_.spread_moments(tiling_, tile, args_.eps);
      Activations::visit(args_.activation, [&](auto act) {
        // All staged activations share one copy of the loop.
        apply<std::conditional_t<kIsStaged<decltype(act)>, Costly, decltype(act)>>(tile, ahead);
      });
    });
  }

 private:
  // Sums the deviations from a pivot: the median of three of the group's elements, so that it is
  // seldom an outlier.
  DN_NOINLINE void find_moments(const Tile& tile) const {
    const T* const x = static_cast<const T*>(args_.input) + tile.start;
    const Loops<A, kWalk> loops(tiling_, tile);
    const int64_t groups = tile.groups.size(), span = tiling_.span, rows = tiling_.rows;
    const int64_t width = tiling_.width, end = kWalk == Walk::kRows ? rows * width : width;
    const double share = 1.0 / (rows * span);
    double *const mean = k_.mean, *const variance = k_.variance, *const offsets = offsets_;
    A* const center = k_.center;

    const T* const middle = x + rows / 2 * width + span / 2;
    const T* const later = x + rows * 2 / 3 * width + span * 2 / 3;
    const auto choose_pivots = [&](int64_t step) DN_LAMBDA {
      for (int64_t n = 0; n < groups; ++n) {
        const A a = widen(x[n * step]), b = widen(middle[n * step]), c = widen(later[n * step]);
        mean[n] = std::max(std::min(a, b), std::min(std::max(a, b), c));
      }
    };
    span == 1 ? choose_pivots(1) : choose_pivots(span);
    loops.spread(mean, 1, center);

    loops.sum(scratch_, offsets, variance, [&](auto at, auto count) DN_LAMBDA {
      const Value pivot = at.of_group(center);
      Value sum = S::load(x + at.column, count) - pivot, squares = sum * sum;
      for (int64_t row = width; row < end; row += width) {
        const Value deviation = S::load(x + row + at.column, count) - pivot;
        sum += deviation, squares = S::fma(deviation, deviation, squares);
      }
      return TwoSums<A>{sum, squares};
    });

    // The variance cancels if the pivot was far from the mean, and squares can overflow.
    const auto is_sound = [&](int64_t n) DN_LAMBDA {
      return (offsets[n] * offsets[n] <= 6 * variance[n]) & (variance[n] < HUGE_VAL);
    };
    int64_t sound = 0;
    for (int64_t n = 0; n < groups; ++n) {
      offsets[n] *= share;
      mean[n] += offsets[n];
      variance[n] = variance[n] * share - offsets[n] * offsets[n];
      sound += is_sound(n);
    }
    for (int64_t n = 0; sound < groups && n < groups; ++n) {
      if (!is_sound(n)) find_moments_slowly(x + n * span, mean[n], variance[n]);
    }
  }

  // One group's, an element at a time and in double.
  __attribute__((cold)) void find_moments_slowly(const T* x, double& mean, double& variance) const {
    const auto average = [&](auto term) {
      double sum = 0;
      for (int64_t row = 0; row < tiling_.rows; ++row) {
        for (int64_t n = 0; n < tiling_.span; ++n) sum += term(widen(x[row * tiling_.width + n]));
      }
      return sum / (tiling_.rows * tiling_.span);
    };
    const double pivot = std::isfinite(widen(x[0])) ? widen(x[0]) : 0;
    mean = pivot + average([&](double value) { return value - pivot; });
    variance = average([&](double value) { return (value - mean) * (value - mean); });
  }

  template <class Act>
  DN_NOINLINE void apply(const Tile& tile, int64_t ahead) const {
    const Coefficients<A> k = k_;
    const T* const x = static_cast<const T*>(args_.input);
    const T* const residual = static_cast<const T*>(args_.residual);
    T* const y = static_cast<T*>(args_.output);
    const Loops<A, kWalk> loops(tiling_, tile);
    A* const queue = scratch_[0];
    [[maybe_unused]] const A slope = static_cast<A>(args_.slope);
    for (int64_t row = 0; row < tiling_.rows; ++row) {
      const int64_t start = tile.start + row * tiling_.width;
      const bool streaming = streaming_ && start % kMaxLanes == 0 && loops.are_vectors_aligned();
      [[maybe_unused]] BitWriter gates(bits_);
      loops.for_each([&](auto at, auto count) DN_LAMBDA {
        const int64_t i = start + at.column;
        prefetch(x, i + ahead);
        if (!streaming) prefetch(y, i + ahead);
        Value z = k.scale_and_shift(k.normalize(S::load(x + i, count), at), at);
        if (residual) z += S::load(residual + i, count);
        if constexpr (Act::kGated) {
          gates.append(S::to_bits(Act::template gate<S>(z)), lanes_of(count));
        }
        if constexpr (kIsStaged<Act>) {
          S::store(queue + at.column, z);
        } else if constexpr (Act::kLearned) {
          S::store(y + i, Act::template value<S>(z, at.of_channel(k.slope)), count, streaming);
        } else {
          S::store(y + i, Act::template value<ElementMath<T>>(z, slope), count, streaming);
        }
      });
      if (Act::kGated && args_.workspace) copy_bits(bits_, tile.columns, args_.workspace, start);
      if (!kIsStaged<Act>) continue;
      run_formula_on_row<A>(formulas_.value, queue, queue, tile.columns);
      for_each_vector<A>(tile.columns, [&](int64_t column, auto count) DN_LAMBDA {
        S::store(y + start + column, S::load(queue + column), count, streaming);
      });
    }
  }

  static constexpr int lanes_of(Full) { return S::kLanes; }
  static constexpr int lanes_of(int count) { return count; }

  const Tiling& tiling_;
  const NormForward& args_;
  const bool streaming_;
  const Formulas<A> formulas_;
  const Coefficients<A> k_;
  A* const scratch_[2];    // For each column.
  double* const offsets_;  // For each group: its mean, less its pivot.
  uint8_t* const bits_;    // Of one row.
};

}  // namespace

bool serves(const NormProblem& problem) {
  constexpr int64_t kLargestPlane = 128, kLargestGroup = 65536;
  const int64_t plane = problem.shape.per_channel();
  return problem.group_size && plane <= kLargestPlane &&
         plane * problem.group_size <= kLargestGroup;
}

void forward(Context& context, const NormForward& args) {
  const Tiling tiling(args, context.threads);
  visit_float_type(args.dtype, [&](auto element) {
    const bool streaming =
        args.output != args.input && args.output != args.residual &&
        should_stream(args.output, args.shape.numel() * sizeof(element), context.threads);
    run_workers<Forward, decltype(element)>(context, tiling, args, streaming);
  });
}

}  // namespace dnnl_norm::cpu::small_planes
