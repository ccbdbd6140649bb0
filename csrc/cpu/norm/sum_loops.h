// The loops that reduce a tile to two sums per channel: sum(u) and sum(u * v).
//
// `Terms` has Element, the tensors' type; S, its Simd; kRows, how many table rows it reads;
// prefetch(index); and operator()(index, coefficients, count), which returns the TwoValues (u, v)
// for a vector. If kStaged, it has stages too (stages.h).
#pragma once

#include "cpu/norm/channels.h"
#include "cpu/norm/stages.h"

namespace dnnl_norm::cpu {

template <class S>
struct TwoValues {
  typename S::Value first{}, second{};

  DN_INLINE void add(const TwoValues& terms) {
    first += terms.first;
    second = S::fma(terms.first, terms.second, second);
  }

  DN_INLINE void add(Queued) {}

  DN_INLINE TwoValues operator+(const TwoValues& other) const {
    return {first + other.first, second + other.second};
  }

  DN_INLINE TwoValues only(typename S::Mask lanes) const {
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

// With `split_prefetch`, it prefetches the first half of each row of the next band of channels.
template <class Terms, class A>
DN_NOINLINE void sum_planes(const Terms terms, const Partition& partition, const Table<A> table,
                            const PartialSums& sums, Range channels, int64_t chunk,
                            bool split_prefetch) {
  using S = typename Terms::S;
  using T = typename Terms::Element;
  constexpr int kStep = S::kLanes << S::kHasPairs, kLine = 64 / sizeof(T);
  const Range rows = partition.chunk_row_range(chunk), piece = partition.chunk_piece(chunk);
  const int64_t inner = partition.shape.inner, period = partition.period;
  const int64_t whole = piece.size() & -kStep, prefetch_mask = (kLine << split_prefetch) - 1;
  const unsigned tail_bits = ~0u << (kStep - piece.size() % kStep);
  struct {
    typename S::Value first, second;
  } totals[kChannelBlock];

  for (int64_t row = rows.begin, count; row < rows.end; row += count) {
    // The streams are neighbouring rows while those last, and then parts of one row.
    count = rows.end - row >= kStreams ? kStreams : 1;
    const int64_t length = count > 1 ? whole : whole / kStreams & -kStep;
    const int64_t gap = count > 1 ? period : length, start = row * period;
    const int64_t gap_ahead = count > 1 ? gap : gap >> split_prefetch;
    Lookahead ahead = Lookahead::near<T>(count);
    if (count == 1) ahead.offset = std::max(ahead.offset, whole);
    if (split_prefetch) {
      ahead = Lookahead::split(start + channels.begin * inner, start + channels.end * inner);
    }

    for (int64_t channel = channels.begin; channel < channels.end; ++channel) {
      const Coefficients<S, Terms::kRows> k(
          [&](int index) DN_LAMBDA { return S::broadcast(table.row(index)[channel]); });
      const int64_t first = start + channel * inner + piece.begin;
      const auto add = [&](const auto& stage, TwoValues<S>& sum, int64_t index) DN_LAMBDA {
        S::template for_each_part<T>([&](auto part)
                                         DN_LAMBDA { sum.add(stage(index, k.row, part)); });
      };
      TwoValues<S> streams[kStreams];
      const int64_t stretch = Terms::kStaged ? kStepsPerStretch * kStep : length;
      for (int64_t from = 0; from < length; from += stretch) {
        in_stages(terms, [&](const auto& stage) DN_LAMBDA {
          for (int64_t j = from; j < std::min(length, from + stretch); j += kStep) {
            if (!(j & prefetch_mask)) {
#pragma GCC unroll 4
              for (int n = 0; n < kStreams; ++n) stage.prefetch(ahead(first + j) + n * gap_ahead);
            }
#pragma GCC unroll 4
            for (int n = 0; n < kStreams; ++n) add(stage, streams[n], first + j + n * gap);
          }
        });
      }
      TwoValues<S> sum = (streams[0] + streams[1]) + (streams[2] + streams[3]);
      in_stages(terms, [&](const auto& stage) DN_LAMBDA {
        for (int64_t j = kStreams * length; j < whole; j += kStep) {
          stage.prefetch(ahead(first + j));
          add(stage, sum, first + j);
        }
        // A plane holds at least one step, so the last one can overlap what came before.
        for (int64_t n = 0; whole < piece.size() && n < count; ++n) {
          stage.prefetch(ahead(first + whole) + n * period);
          const int64_t last = first + n * period + piece.size() - kStep;
          S::template for_each_part<T>([&](auto part) DN_LAMBDA {
            sum.add(stage(last, k.row, part).only(S::from_bits(tail_bits, part)));
          });
        }
      });
      auto& total = totals[channel - channels.begin];
      if (row > rows.begin) sum = sum + TwoValues<S>{total.first, total.second};
      total = {sum.first, sum.second};
    }
  }
  for (int64_t c = 0; c < channels.size(); ++c) {
    sums.first(chunk)[channels.begin + c] = S::total(totals[c].first);
    sums.second(chunk)[channels.begin + c] = S::total(totals[c].second);
  }
}

// Adds up the columns that belong to each channel.
template <class A>
void gather_columns(const A* __restrict columns, const Partition& partition, int64_t channels,
                    double* __restrict to) {
  const int64_t inner = partition.shape.inner;
  std::fill_n(to, channels, 0.0);
  for (int64_t copy = 0; copy < partition.fold; ++copy, columns += channels * inner) {
    if (inner == 1) {
      for (int64_t c = 0; c < channels; ++c) to[c] += columns[c];
      continue;
    }
    int64_t c = 0;
    for (; c + 4 <= channels; c += 4) {  // A lane for each of four channels.
      Vector<double, 4> four;
      memcpy(&four, to + c, sizeof(four));
      for (const A *at = columns + c * inner, *end = at + inner; at < end; ++at) {
        const Vector<A, 4> values{at[0], at[inner], at[2 * inner], at[3 * inner]};
        four += __builtin_convertvector(values, Vector<double, 4>);
      }
      memcpy(to + c, &four, sizeof(four));
    }
    for (; c < channels; ++c) {
      for (int64_t position = 0; position < inner; ++position)
        to[c] += columns[c * inner + position];
    }
  }
}

// A tile's sums by column. A few dozen rows are added in precision A, and then those into doubles.
template <class A>
class ColumnSums {
 public:
  alignas(64) A recent[2][kMaxTileColumns];
  alignas(64) double total[2][kMaxTileColumns];

  explicit ColumnSums(int64_t columns) : width_(round_up(columns, kMaxLanes)) {
    for (int sum = 0; sum < 2; ++sum) std::fill_n(recent[sum], width_, A(0));
  }

  template <class Count>
  DN_INLINE void keep(int64_t place, const TwoValues<Simd<A>>& both, Count count) {
    Simd<A>::store(recent[0] + place, both.first, count);
    Simd<A>::store(recent[1] + place, both.second, count);
  }

  // Puts the sums of whole pairs from unpack order back in the order of their columns.
  void reorder_pairs(int64_t columns) {
    for (int sum = 0; sum < 2; ++sum) {
      for (int64_t j = 0; j + kPairLanes <= columns; j += kPairLanes) {
        undo_unpack_order(recent[sum] + j);
        if (flushed_) undo_unpack_order(total[sum] + j);
      }
    }
  }

  void flush() {
    using S = Simd<A>;
    using D = Simd<double>;
    for (int sum = 0; sum < 2; ++sum) {
      if (!flushed_) std::fill_n(total[sum], width_, 0.0);
      for (int64_t j = 0; j < width_; j += S::kLanes) {
        double* const to = total[sum] + j;
        S::as_doubles(S::load(recent[sum] + j), [&](int lane, D::Value part) DN_LAMBDA {
          D::store(to + lane, D::load(to + lane) + part);
        });
        S::store(recent[sum] + j, S::broadcast(0));
      }
    }
    flushed_ = true;
  }

  // Writes each channel's two sums.
  DN_NOINLINE void gather(const Partition& partition, int64_t channels, double* first,
                          double* second) {
    if (flushed_) flush();
    for (int sum = 0; sum < 2; ++sum) {
      double* const to = sum ? second : first;
      flushed_ ? gather_columns(total[sum], partition, channels, to)
               : gather_columns(recent[sum], partition, channels, to);
    }
  }

 private:
  const int64_t width_;
  bool flushed_ = false;  // Until then, `total` is not set.
};

// The rows that start at `starts`, `period` apart, in each of a few streams `gap` apart.
struct RowWalk {
  Range starts;
  int64_t period, gap = 0;
  // Prefetches run this far ahead, and from `streams_end` on they go to the next chunk's streams.
  int64_t ahead = 0, streams_end = 0;
};

template <int kCount, class Terms, class A>
DN_NOINLINE void sum_rows(const Terms terms, const Table<A> table, ColumnSums<A>& sums,
                          const RowWalk walk, const Range columns) {
  using S = typename Terms::S;
  using T = typename Terms::Element;
  // Only the streams go by pairs. They come first, and ColumnSums::reorder_pairs() follows them.
  constexpr bool kPairs = kCount > 1 && S::kHasPairs;
  constexpr int kLine = 64 / sizeof(T), kStep = S::kLanes << kPairs;
  // The new sums for a part of the columns from `j` on. The old ones are kept at `place`.
  const auto added = [&](const auto& stage, int64_t start, int64_t j, int64_t place,
                         auto part) DN_LAMBDA {
    const Coefficients<S, Terms::kRows> k(
        [&](int row) DN_LAMBDA { return S::load(table.row(row) + columns.begin + j, part); });
    TwoValues<S> both{S::load(sums.recent[0] + place), S::load(sums.recent[1] + place)};
#pragma GCC unroll 4
    for (int n = 0; n < kCount; ++n) both.add(stage(start + n * walk.gap + j, k.row, part));
    return both;
  };
  const auto add_vector = [&](const auto& stage, int64_t start, int64_t j, auto count)
                              DN_LAMBDA { sums.keep(j, added(stage, start, j, j, count), count); };
  const int64_t steps_end = columns.size() & -kStep, whole = columns.size() & -S::kLanes;
  const int rest = static_cast<int>(columns.size() - whole);
  const int64_t stretch = Terms::kStaged ? kStepsPerStretch * kStep : steps_end;
  for (int64_t start = walk.starts.begin; start < walk.starts.end; start += walk.period) {
    int64_t later = start + walk.ahead;
    if (later >= walk.streams_end) later += (kCount - 1) * walk.gap;
    for (int64_t from = 0; from < steps_end; from += stretch) {
      in_stages(terms, [&](const auto& stage) DN_LAMBDA {
        for (int64_t j = from; j < std::min(steps_end, from + stretch); j += kStep) {
          if (j % kLine == 0) {
#pragma GCC unroll 4
            for (int n = 0; n < kCount; ++n) stage.prefetch(later + n * walk.gap + j);
          }
          if constexpr (kPairs) {  // Both are found before either is stored, to share their loads.
            const TwoValues<S> first = added(stage, start, j, j, PairPart<T, 0>{});
            const TwoValues<S> second = added(stage, start, j, j + S::kLanes, PairPart<T, 1>{});
            sums.keep(j, first, Full{});
            sums.keep(j + S::kLanes, second, Full{});
          } else {
            add_vector(stage, start, j, Full{});
          }
        }
      });
    }
    if (steps_end == columns.size()) continue;
    in_stages(terms, [&](const auto& stage) DN_LAMBDA {
      if (kPairs && steps_end < whole) add_vector(stage, start, steps_end, Full{});
      if (rest) add_vector(stage, start, whole, rest);
    });
  }
}

template <class Terms, class A>
void sum_columns(const Terms& terms, const Partition& partition, const Table<A>& table,
                 const PartialSums& sums, Range channels, int64_t chunk) {
  constexpr int64_t kRowsPerFlush = 32 / kStreams;
  const int64_t period = partition.period, inner = partition.shape.inner;
  const Range rows = partition.chunk_row_range(chunk);
  const Range columns{channels.begin * inner, channels.end * inner * partition.fold};
  const int64_t begin = rows.begin * period + columns.begin, gap = rows.size() / kStreams * period;
  const int64_t near = Lookahead::near<typename Terms::Element>(kStreams).offset;
  const int64_t ahead = ceil_div(near, columns.size()) * period, end = begin + gap;

  ColumnSums<A> tile(columns.size());
  for (int64_t start = begin; start < end; start += kRowsPerFlush * period) {
    if (start > begin) tile.flush();
    const Range starts{start, std::min(end, start + kRowsPerFlush * period)};
    sum_rows<kStreams>(terms, table, tile, {starts, period, gap, ahead, end}, columns);
  }
  if constexpr (Terms::S::kHasPairs && kInUnpackOrder<typename Terms::Element>) {
    tile.reorder_pairs(columns.size());
  }
  const Range odd_rows{begin + kStreams * gap, rows.end * period};
  sum_rows<1>(terms, table, tile, {odd_rows, period}, columns);
  const int64_t left_over = partition.shape.numel() - partition.rows * period;
  if (left_over && rows.end == partition.rows) {
    sum_rows<1>(terms, table, tile, {{odd_rows.end, odd_rows.end + 1}, period}, {0, left_over});
  }
  tile.gather(partition, channels.size(), sums.first(chunk) + channels.begin,
              sums.second(chunk) + channels.begin);
}

template <class Terms, class A>
void sum_tile(const Terms& terms, const Partition& partition, const Table<A>& table,
              const PartialSums& sums, Range channels, int64_t chunk, bool split_prefetch) {
  if (partition.planar) {
    sum_planes(terms, partition, table, sums, channels, chunk, split_prefetch);
  } else {
    sum_columns(terms, partition, table.around(channels.begin), sums, channels, chunk);
  }
}

}  // namespace dnnl_norm::cpu
