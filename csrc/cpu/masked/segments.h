// What the masked loops do with a segment. They are compiled once per element type: activations
// run out of line, on a segment at a time.
#pragma once

#include "cpu/batch_norm/formulas.h"
#include "cpu/masked/tiles.h"
#include "cpu/simd/bundle.h"

namespace dnnl_norm::cpu::masked {

// Calls visit(offset, count, keep) for each vector. keep(vector) zeroes the lanes that do not
// count.
template <class S, class Visit>
DN_INLINE void for_each_vector(const Segment& segment, Visit visit) {
  using Value = typename S::Value;
  if (segment.is_whole()) {
#pragma GCC unroll 2
    for (int j = 0; j < kSegment; j += S::kLanes) {
      visit(j, Full{}, [](Value all) DN_LAMBDA { return all; });
    }
    return;
  }
  int j = 0;
  const auto keep = [&](Value some) DN_LAMBDA {
    return S::select(S::from_bits(static_cast<unsigned>(segment.bits >> j)), some, Value{});
  };
  for (; j + S::kLanes <= segment.size; j += S::kLanes) visit(j, Full{}, keep);
  if (j < segment.size) visit(j, segment.size - j, keep);
}

// Does nothing for a null array, here and in clear().
template <class T>
DN_INLINE void prefetch(const T* array, const Segment& segment) {
  if (!array) return;
  for (int64_t i = segment.ahead.begin; i < segment.ahead.end; i += 64 / sizeof(T))
    cpu::prefetch(array, i);
}

template <class T>
DN_INLINE void clear(T* array, const Segment& segment, bool streaming) {
  using S = Simd<Compute<T>>;
  if (!array) return;
  for_each_vector<S>(segment, [&](int j, auto count, auto) DN_LAMBDA {
    S::store(array + segment.index + j, typename S::Value{}, count, streaming);
  });
}

// A value for each column of a tile. A vector may start at any of them.
template <class A>
struct Columns {
  alignas(64) A values[kColumns + kMaxLanes];

  // From a value per channel, or zeros.
  void fill(const Tiles& tiles, Range channels, const A* from = nullptr) {
    const int64_t repeat = tiles.columns_per_channel(), used = from ? tiles.columns(channels) : 0;
    const auto clean = [&](int64_t c) {  // pack() needs NaNs without a payload.
      const A value = from[channels.begin + c];
      return value == value ? value : std::numeric_limits<A>::quiet_NaN();
    };
    if (repeat == 1) {
      for (int64_t c = 0; c < used; ++c) values[c] = clean(c);
    } else {
      for (int64_t c = 0; c * repeat < used; ++c)
        std::fill_n(values + c * repeat, repeat, clean(c));
    }
    std::fill(values + used, values + tiles.columns(channels) + kMaxLanes, A(0));
  }

  DN_INLINE auto operator[](int64_t column) const { return Simd<A>::load(values + column); }
};

// Two sums for each column.
class ColumnTotals {
  using D = Simd<double>;

 public:
  ColumnTotals(const Tiles& tiles, Range channels) {
    first_.fill(tiles, channels);
    second_.fill(tiles, channels);
  }

  template <class S>
  DN_INLINE void add(int64_t column, typename S::Value first, typename S::Value second) {
    const auto add_to = [&](Columns<double>& sums, auto terms) DN_LAMBDA {
      S::as_doubles(terms, [&](int lane, D::Value part) DN_LAMBDA {
        D::store(sums.values + column + lane, sums[column + lane] + part);
      });
    };
    add_to(first_, first), add_to(second_, second);
  }

  void submit(Tiles& tiles, Range channels, int64_t chunk) const {
    tiles.keep_sums(channels, chunk, first_.values, second_.values);
  }

 private:
  Columns<double> first_, second_;
};

// Every channel's coefficients, and a tile's copy of them by column.
template <class A, int kRows>
class Coefficients {
 public:
  enum Row { kCenter, kScale, kShift, kUnit, kAlong, kOffset };

  // The activation's argument for a whole vector, with the bits that OfTile gives.
  template <class Value, class T>
  static DN_INLINE Value argument(Value centered, const Value* k, const T* residual, int64_t i) {
    const Value z = Simd<A>::fma(centered, k[kScale], k[kShift]);
    return residual ? z + Simd<A>::load(residual + i) : z;
  }

  struct OfTile {
    Columns<A> row[kRows];

    OfTile(const Coefficients& all, const Tiles& tiles, Range channels, int rows = kRows) {
      for (int n = 0; n < rows; ++n) row[n].fill(tiles, channels, all[n]);
    }

    // Calls visit(offset, a vector of each row) for the vectors of a whole segment.
    template <class Visit>
    DN_INLINE void for_each_of_whole(const Segment& at, bool planar, Visit visit) const {
      typename Simd<A>::Value k[kRows];
      const auto load = [&](int64_t column) DN_LAMBDA {
#pragma GCC unroll 8
        for (int n = 0; n < kRows; ++n) k[n] = row[n][column];
      };
      if (planar) {
        load(at.column);
#pragma GCC unroll 4
        for (int j = 0; j < kSegment; j += Simd<A>::kLanes) visit(j, k);
      } else {
#pragma GCC unroll 2
        for (int j = 0; j < kSegment; j += Simd<A>::kLanes) load(at.column + j), visit(j, k);
      }
    }

    template <class T, class Count>
    DN_INLINE auto centered(const T* x, const Segment& at, int j, Count count) const {
      return Simd<A>::load(x + at.index + j, count) - row[kCenter][at.column + j];
    }

    // The activation's argument. Backward gets forward's bits, and so finds the same gates open.
    template <class T, class Count>
    DN_INLINE auto argument(const T* x, const T* residual, const Segment& at, int j,
                            Count count) const {
      const int64_t column = at.column + j;
      const auto z =
          Simd<A>::fma(centered(x, at, j, count), row[kScale][column], row[kShift][column]);
      return residual ? z + Simd<A>::load(residual + at.index + j, count) : z;
    }
  };

  Coefficients(Context& context, const BatchNormProblem& problem)
      : problem_(problem), data_(context.allocate<A>(kRows * problem.shape.channels)) {}

  A* operator[](int row) const { return data_ + row * problem_.shape.channels; }

  // Sets the first three rows for a block of channels.
  void set_affine(Range channels, const double* mean, const double* variance) const {
    Block<double> weight, bias;
    load_channels(problem_.weight, channels, weight, 1);
    load_channels(problem_.bias, channels, bias);
    for (int64_t c = 0, at = channels.begin; at < channels.end; ++c, ++at) {
      const double invstd = inverse_std(variance[c], problem_.eps);
      const auto [center, scale, shift] = make_affine<A>(mean[c], invstd, weight[c], bias[c]);
      (*this)[kCenter][at] = center, (*this)[kScale][at] = scale, (*this)[kShift][at] = shift;
    }
  }

 private:
  const BatchNormProblem& problem_;
  A* const data_;
};

// The identity and ReLU, which whole segments run in line, with no stages.
template <class A>
class QuickGate {
  using S = Simd<A>;

 public:
  bool serves;

  explicit QuickGate(Activation activation) : serves(activation == kIdentity) {
    Activations::visit(activation, [&](auto act) {
      if (std::is_same_v<decltype(act), Relu>) serves = true, threshold_ = 0;
    });
  }

  DN_INLINE auto operator()(typename S::Value z, typename S::Value passed) const {
    return S::select(S::not_less_equal(z, S::broadcast(threshold_)), passed, S::broadcast(0));
  }

 private:
  A threshold_ = std::numeric_limits<A>::quiet_NaN();  // Nothing is below that.
};

// An activation, and room for a segment's vectors to go through it.
template <class A>
class Activator {
  using S = Simd<A>;
  using Value = typename S::Value;
  static constexpr int kVectors = round_up(kSegment / S::kLanes, kMaxBundle);

 public:
  Value z[kVectors] = {}, dy[kVectors] = {};

  explicit Activator(const BatchNormProblem& problem)
      : activation_(problem.activation), slope_(problem.slope), costly_(activation_) {}

  // Replaces `z` by the activation's values, or by its gradients given `dy`.
  template <bool kGradient>
  DN_NOINLINE void run(int size) {
    const int count = static_cast<int>(ceil_div(size, S::kLanes));
    if (costly_.value) {
      std::fill(z + count, z + kVectors, Value{});
      return (kGradient ? costly_.gradient : costly_.value)(z, dy, count);
    }
    const A slope = slope_;
    Activations::visit(activation_, [&](auto act) DN_LAMBDA {
      using Act = decltype(act);
      for (int n = 0; n < count; ++n) {
        if constexpr (Act::kCostly) {
        } else if constexpr (!kGradient) {
          z[n] = Act::template value<S>(z[n], slope);
        } else if constexpr (Act::kGated) {
          z[n] = gated_gradient<Act::kLeaks, S>(dy[n], Act::template gate<S>(z[n]), slope);
        } else if constexpr (Act::kSmooth) {
          z[n] = Act::template gradient<S>(dy[n], z[n]);
        }
      }
    });
  }

 private:
  const Activation activation_;
  const A slope_;
  const Formulas<A> costly_;
};

}  // namespace dnnl_norm::cpu::masked
