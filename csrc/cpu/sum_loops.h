// The loops that reduce a tile to two sums per channel: sum(u) and sum(u * v).
//
// `Terms` has Element, the tensors' type; S, its Simd; kRows, how many table rows it reads;
// prefetch(index); and operator()(index, coefficients, count), which returns the Pair (u, v) for a
// vector.
#pragma once

#include "cpu/channels.h"
#include "cpu/simd.h"

namespace dnnl_norm::cpu {

template <class S>
struct Pair {
  typename S::Value first{}, second{};

  DN_INLINE void add(const Pair& terms) {
    first += terms.first;
    second = S::fma(terms.first, terms.second, second);
  }

  DN_INLINE Pair only(typename S::Mask lanes) const {
    return {S::select(lanes, first, S::broadcast(0)), S::select(lanes, second, S::broadcast(0))};
  }
};

template <class S, int kRows>
struct Coefficients {
  typename S::Value row[kRows];

  template <class Load>
  DN_INLINE explicit Coefficients(Load load) {
#pragma GCC unroll 8
    for (int index = 0; index < kRows; ++index) row[index] = load(index);
  }
};

// With `half_pace`, it prefetches the first half of each row of the next group of channels.
template <class Terms, class A>
DN_NOINLINE void sum_planes(const Terms terms, const Partition& partition, const Table<A> table,
                            const PartialSums& sums, Range channels, int64_t chunk,
                            bool half_pace) {
  using S = typename Terms::S;
  constexpr int kLanes = S::kLanes, kLine = 64 / sizeof(typename Terms::Element);
  const Range rows = partition.chunk_row_range(chunk), piece = partition.chunk_piece(chunk);
  const int64_t inner = partition.shape.inner, period = partition.period;
  const int tail = piece.size() % kLanes;
  const auto tail_lanes = S::from_bits(~0u << (kLanes - tail));
  const Lookahead near = Lookahead::near<typename Terms::Element>();

  for (int64_t channel = channels.begin; channel < channels.end; ++channel) {
    const Coefficients<S, Terms::kRows> k(
        [&](int row) DN_LAMBDA { return S::broadcast(table.row(row)[channel]); });
    const auto at = [&](int64_t index) DN_LAMBDA { return terms(index, k.row, Full{}); };
    Pair<S> a, b, c, d;
    for (int64_t start = rows.begin * period; start < rows.end * period; start += period) {
      const Lookahead ahead = half_pace ? Lookahead::halfway(start + channels.begin * inner,
                                                             start + channels.end * inner)
                                        : near;
      int64_t i = start + channel * inner + piece.begin;
      const int64_t end = i + piece.size();
      for (; i + 4 * kLanes <= end; i += 4 * kLanes) {
#pragma GCC unroll 4
        for (int line = 0; line < 4 * kLanes; line += kLine) terms.prefetch(ahead(i + line));
        a.add(at(i));
        b.add(at(i + kLanes));
        c.add(at(i + 2 * kLanes));
        d.add(at(i + 3 * kLanes));
      }
      for (; i + kLanes <= end; i += kLanes) {
        terms.prefetch(ahead(i));
        a.add(at(i));
      }
      // A plane holds at least a vector, so the last one can overlap what came before.
      if (tail) b.add(at(end - kLanes).only(tail_lanes));
    }
    sums.first(chunk)[channel] = S::total((a.first + b.first) + (c.first + d.first));
    sums.second(chunk)[channel] = S::total((a.second + b.second) + (c.second + d.second));
  }
}

struct ColumnSums {
  alignas(64) double first[kMaxTileColumns + kMaxLanes], second[kMaxTileColumns];
};

// Adds a few rows in registers, and then those sums into `sums`. That goes down the columns, which
// memory serves badly, so it prefetches a later strip along the rows.
template <class Terms, class A>
DN_NOINLINE void sum_strip(const Terms terms, const Table<A> table, ColumnSums& sums, int64_t start,
                           int64_t period, int rows, Range columns) {
  using S = typename Terms::S;
  using D = Simd<double>;
  constexpr int kLine = 64 / sizeof(typename Terms::Element);
  int64_t next = start + 2 * rows * period, next_row_end = next + columns.size();
  const auto add_vectors = [&](auto vectors, int64_t j, auto count) DN_LAMBDA {
    constexpr int kVectors = vectors(), kColumns = kVectors * S::kLanes;
    const auto coefficients = [&](int n) DN_LAMBDA {
      return Coefficients<S, Terms::kRows>([&](int row) DN_LAMBDA {
        return S::load(table.row(row) + columns.begin + j + n * S::kLanes, count);
      });
    };
    const Coefficients<S, Terms::kRows> k[] = {coefficients(0), coefficients(kVectors - 1)};
    Pair<S> strip[kVectors];
    for (int64_t i = start + j, end = i + rows * period; i < end; i += period) {
      terms.prefetch(next);
      if (kColumns > kLine) terms.prefetch(next + kLine);
      next += kColumns;
      if (next >= next_row_end) {
        next_row_end += period;
        next = next_row_end - columns.size();
      }
#pragma GCC unroll 2
      for (int n = 0; n < kVectors; ++n) {
        const Pair<S> values = terms(i + n * S::kLanes, k[n].row, count);
        if constexpr (std::is_same_v<decltype(count), Full>) {
          strip[n].add(values);
        } else {
          strip[n].add(values.only(S::first_lanes(count)));
        }
      }
    }
    const auto flush = [&](double* to, typename S::Value values) DN_LAMBDA {
      S::as_doubles(values, [&](int lane, D::Value part)
                                DN_LAMBDA { D::store(to + lane, D::load(to + lane) + part); });
    };
#pragma GCC unroll 2
    for (int n = 0; n < kVectors; ++n) {
      flush(sums.first + j + n * S::kLanes, strip[n].first);
      flush(sums.second + j + n * S::kLanes, strip[n].second);
    }
  };
  const std::integral_constant<int, 1> one;
  const std::integral_constant<int, 2> two;
  int64_t j = 0;
  for (; j + 2 * S::kLanes <= columns.size(); j += 2 * S::kLanes) add_vectors(two, j, Full{});
  if (j + S::kLanes <= columns.size()) {
    add_vectors(one, j, Full{});
    j += S::kLanes;
  }
  if (j < columns.size()) add_vectors(one, j, static_cast<int>(columns.size() - j));
}

// Adds up the columns that belong to each channel.
inline void gather_columns(const double* __restrict columns, const Partition& partition,
                           int64_t channels, double* __restrict to) {
  const int64_t inner = partition.shape.inner;
  if (inner == 1 && partition.fold == 1) return void(std::copy_n(columns, channels, to));
  std::fill_n(to, channels, 0.0);
  for (int64_t copy = 0; copy < partition.fold; ++copy, columns += channels * inner) {
    for (int64_t position = 0; position < inner; ++position) {
      for (int64_t c = 0; c < channels; ++c) to[c] += columns[c * inner + position];
    }
  }
}

template <class Terms, class A>
void sum_columns(const Terms& terms, const Partition& partition, const Table<A>& table,
                 const PartialSums& sums, Range channels, int64_t chunk) {
  const int64_t period = partition.period, inner = partition.shape.inner;
  // About 8 KiB. The prefetches run two strips ahead.
  constexpr int64_t kWidth = sizeof(typename Terms::Element);
  const int64_t strip = std::clamp<int64_t>(8192 / (period * kWidth), 32 / kWidth, 32);
  const Range rows = partition.chunk_row_range(chunk);
  const Range columns{channels.begin * inner, channels.end * inner * partition.fold};
  ColumnSums tile;
  std::fill_n(tile.first, round_up(columns.size(), kMaxLanes), 0.0);
  std::fill_n(tile.second, round_up(columns.size(), kMaxLanes), 0.0);
  for (int64_t row = rows.begin; row < rows.end; row += strip) {
    sum_strip(terms, table, tile, row * period + columns.begin, period,
              static_cast<int>(std::min(strip, rows.end - row)), columns);
  }
  const int64_t left_over = partition.shape.numel() - partition.rows * period;
  if (left_over && rows.end == partition.rows) {
    sum_strip(terms, table, tile, rows.end * period, period, 1, {0, left_over});
  }
  gather_columns(tile.first, partition, channels.size(), sums.first(chunk) + channels.begin);
  gather_columns(tile.second, partition, channels.size(), sums.second(chunk) + channels.begin);
}

template <class Terms, class A>
void sum_tile(const Terms& terms, const Partition& partition, const Table<A>& table,
              const PartialSums& sums, Range channels, int64_t chunk, bool half_pace) {
  if (partition.planar) {
    sum_planes(terms, partition, table, sums, channels, chunk, half_pace);
  } else {
    sum_columns(terms, partition, table, sums, channels, chunk);
  }
}

}  // namespace dnnl_norm::cpu
