// The loops that visit a run of elements with their channels' coefficients.
//
// They step through memory in aligned vectors whatever the shape, so stores can stream and
// workspace bits fill whole bytes. Only the two ends of a run are partial.
//
// `Map` has Element, S, kRows, kStaged and prefetch(index) as the Terms of sum_loops.h do, and an
// operator()(index, coefficients, count) that writes a vector's results. If S has pairs,
// pair(index, first part's coefficients, second part's) writes those of an aligned one.
// Its `streaming` says whether the stores bypass the cache.
#pragma once

#include "cpu/norm/sum_loops.h"

namespace dnnl_norm::cpu {

// How much of one stream's plane or row is visited before the next stream's.
inline constexpr int64_t kTurnBytes = 512;
static_assert(2 * kStreams * kTurnBytes <= kQueueBytes, "a turn of half precision must fit");

// Whether streams can take turns as short as a vector. Where they lie whole pages apart, a load
// waits for the other streams' stores, which only seem to be to the same place. With short turns,
// that can make a pass five times as slow.
template <class T>
bool can_interleave(const Streams& streams) {
  constexpr int64_t kNear = 256, kBytes = sizeof(T);
  for (int64_t n = 1; n < streams.count; ++n) {
    if ((n * streams.gap * kBytes + kNear) % kPageBytes < 2 * kNear) return false;
  }
  return true;
}

// The coefficients of a vector whose first `count` lanes are in `channel`, and the rest in `next`.
template <class Map, class A>
DN_INLINE auto straddling(const Table<A>& table, int64_t channel, int64_t next, int count) {
  using S = typename Map::S;
  const auto lanes = S::first_lanes(count);
  return Coefficients<S, Map::kRows>([&](int row) DN_LAMBDA {
    return S::select(lanes, S::broadcast(table.row(row)[channel]),
                     S::broadcast(table.row(row)[next]));
  });
}

template <class Map, class A, class Part = Full>
DN_INLINE auto from_column(const Table<A>& table, int64_t column, Part part = {}) {
  using S = typename Map::S;
  return Coefficients<S, Map::kRows>(
      [&](int row) DN_LAMBDA { return S::load(table.row(row) + column, part); });
}

// The coefficients of one of the two vectors that map_pair() visits from `column` on.
template <class Map, int kIndex, class A>
DN_INLINE auto of_pair(const Table<A>& table, int64_t column) {
  if constexpr (Map::S::kHasPairs) {
    return from_column<Map>(table, column, PairPart<typename Map::Element, kIndex>{});
  } else {
    return from_column<Map>(table, column + kIndex * Map::S::kLanes);
  }
}

// Fewer than kMaxLanes elements, at any position.
template <class Map, class A>
DN_NOINLINE void map_edge(const Map& map, const Partition& partition, const Table<A>& table,
                          Range run) {
  const Shape& shape = partition.shape;
  while (run.begin < run.end) {
    int count = static_cast<int>(std::min<int64_t>(run.size(), Map::S::kLanes - 1));
    const int64_t column = run.begin % partition.period, channel = column / shape.inner;
    if (partition.planar) count = std::min<int64_t>(count, (channel + 1) * shape.inner - column);
    const auto k = partition.planar ? straddling<Map>(table, channel, channel, 0)
                                    : from_column<Map>(table, column);
    in_stages(map, [&](const auto& stage) DN_LAMBDA { stage(run.begin, k.row, count); });
    run.begin += count;
  }
}

// Visits one or two vectors from the aligned `i` on, and prefetches from `later` on.
template <class Map, class K>
DN_INLINE void map_vector(const Map& map, int64_t i, int64_t later, const K& k) {
  map.prefetch(later);
  // The mask changes nothing, but lets the compiler drop the shifts of workspace bits.
  map(i & -Map::S::kLanes, k.row, Full{});
}

template <class Map, class K>
DN_INLINE void map_pair(const Map& map, int64_t i, int64_t later, bool split_prefetch,
                        const K& first, const K& second) {
  constexpr int kLanes = Map::S::kLanes, kLine = 64 / sizeof(typename Map::Element);
  if constexpr (Map::S::kHasPairs) {
    map.prefetch(later);
    map.pair(i & -2 * kLanes, first.row, second.row);
  } else {
    map_vector(map, i, later, first);
    if (kLanes == kLine && !split_prefetch) map.prefetch(later + kLanes);
    map((i & -kLanes) + kLanes, second.row, Full{});
  }
}

// Where a walk over planes has got to.
struct PlaneCursor {
  int64_t i, channel, plane_end;
};

// Visits the elements from the cursor up to `stop`, in each stream. The cursor that it returns is
// right only if kResumes.
template <bool kResumes, class Map, class A>
DN_INLINE PlaneCursor walk_planes(const Map& map, const Shape& shape, const Table<A>& table,
                                  const Streams& streams, const Lookahead ahead,
                                  const PlaneCursor from, const int64_t stop) {
  using S = typename Map::S;
  constexpr int64_t kTurn = kTurnBytes / sizeof(typename Map::Element), kPair = 2 * S::kLanes;
  const int64_t gap = streams.gap, span = streams.count * gap;
  int64_t i = from.i, channel = from.channel, plane_end = from.plane_end;
  for (; i < stop; plane_end += shape.inner) {
    const int64_t end = std::min(stop, plane_end);
    const int64_t next = channel + 1 == shape.channels ? 0 : channel + 1;
    const Coefficients<S, Map::kRows> k(
        [&](int row) DN_LAMBDA { return S::broadcast(table.row(row)[channel]); });
    const auto one_vector = [&](const auto& coefficients) DN_LAMBDA {
      int64_t shift = 0;
      do {
        map_vector(map, i + shift, ahead(i) + shift, coefficients);
      } while ((shift += gap) < span);
      i += S::kLanes;
    };
    if (S::kHasPairs && i % kPair && i + S::kLanes <= end) one_vector(k);
    const int64_t pairs_end = i + ((end - i) & -kPair);
    for (int64_t turn_end; i < pairs_end; i = turn_end) {
      turn_end = std::min(pairs_end, i + kTurn);
      int64_t shift = 0;
      do {
        for (int64_t j = i; j < turn_end; j += kPair) {
          map_pair(map, j + shift, ahead(j) + shift, ahead.split_prefetch, k, k);
        }
      } while ((shift += gap) < span);
    }
    if (i + S::kLanes <= end) one_vector(k);
    if (i < end) one_vector(straddling<Map>(table, channel, next, static_cast<int>(end - i)));
    if (kResumes && end < plane_end) break;
    channel = next;
  }
  return {i, channel, plane_end};
}

template <class Map, class A>
DN_NOINLINE void map_planes(const Map map, const Partition& partition, const Table<A> table,
                            const Streams streams, const Lookahead ahead) {
  const Shape shape = partition.shape;
  const Range run = streams.first;
  const int64_t plane = run.begin / shape.inner;
  PlaneCursor at{run.begin, plane % shape.channels, (plane + 1) * shape.inner};
  if constexpr (Map::kStaged) {
    while (at.i < run.end) {
      const PlaneCursor from = at;
      const int64_t stop =
          std::min<int64_t>(run.end, at.i + kTurnBytes / sizeof(typename Map::Element));
      in_stages(map, [&](const auto& stage) DN_LAMBDA {
        at = walk_planes<true>(stage, shape, table, streams, ahead, from, stop);
      });
    }
  } else {
    walk_planes<false>(map, shape, table, streams, ahead, at, run.end);
  }
}

template <class Map, class A>
DN_NOINLINE void map_columns(const Map map, int64_t period, const Table<A> table,
                             const Streams streams, const int64_t ahead) {
  constexpr int kPair = 2 * Map::S::kLanes;
  const Range run = streams.first;
  const int64_t gap = streams.gap, span = streams.count * gap;
  const int64_t pairs_end = run.begin + (run.size() & -kPair);
  const int64_t stretch = Map::kStaged ? kStepsPerStretch * kPair : run.size();
  int64_t column = run.begin % period;
  for (int64_t from = run.begin; from < pairs_end; from += stretch) {
    const int64_t first_column = column, end = std::min(pairs_end, from + stretch);
    in_stages(map, [&](const auto& stage) DN_LAMBDA {
      column = first_column;
      // A row's last pair may run into the next row, as the table does.
      for (int64_t i = from; i < end; i += kPair) {
        const auto first = of_pair<Map, 0>(table, column), second = of_pair<Map, 1>(table, column);
        for (int64_t j = i; j < i + span; j += gap) {
          map_pair(stage, j, j + ahead, /*split_prefetch=*/false, first, second);
        }
        for (column += kPair; column >= period;) column -= period;
      }
    });
  }
  if (kPair <= kMaxLanes || pairs_end == run.end) return;  // Runs are multiples of kMaxLanes.
  in_stages(map, [&](const auto& stage) DN_LAMBDA {
    for (int64_t j = pairs_end; j < pairs_end + span; j += gap) {
      map_vector(stage, j, j + ahead, from_column<Map>(table, column));
    }
  });
}

// The same in long turns along each row, for whole pairs. The streams cannot share coefficients
// then.
template <class Map, class A>
DN_NOINLINE void map_long_rows(const Map map, int64_t period, const Table<A> table,
                               const Streams streams, const int64_t ahead) {
  constexpr int64_t kTurn = kTurnBytes / sizeof(typename Map::Element), kPair = 2 * Map::S::kLanes;
  const Range run = streams.first;
  const int64_t gap = streams.gap, span = streams.count * gap;
  for (int64_t i = run.begin, column = i % period, length; i < run.end; i += length) {
    length = std::min({run.end - i, round_up(period - column, kPair), kTurn});
    in_stages(map, [&](const auto& stage) DN_LAMBDA {
      for (int64_t start = i; start < i + span; start += gap) {
        for (int64_t j = 0; j < length; j += kPair) {
          map_pair(stage, start + j, start + j + ahead, /*split_prefetch=*/false,
                   of_pair<Map, 0>(table, column + j), of_pair<Map, 1>(table, column + j));
        }
      }
    });
    if ((column += length) >= period) column -= period;
  }
}

template <class Map, class A>
void map_streams(const Map& map, const Partition& partition, const Table<A>& whole_table,
                 const Streams& streams, const Lookahead ahead) {
  const auto [run, count, gap] = streams;
  const Table<A> table = whole_table.around_element(run.begin);
  const int64_t begin = std::min(run.end, round_up(run.begin, kMaxLanes));
  const Range body{begin, std::max(begin, run.end / kMaxLanes * kMaxLanes)};
  using T = typename Map::Element;
  const int64_t row = partition.planar ? partition.shape.inner : partition.period;
  const bool long_turns = row * int64_t{sizeof(T)} >= 2 * kTurnBytes;
  const bool short_turns = can_interleave<T>(streams);
  const bool alone =
      (map.streaming && Isa::prefers_one_store_stream()) || !(long_turns || short_turns);
  const int64_t together = alone ? 1 : count;
  for (int64_t shift = 0; shift < count * gap; shift += together * gap) {
    Streams some{{body.begin + shift, body.end + shift}, together, gap};
    if (partition.planar) {
      map_planes(map, partition, table, some, ahead.moved(shift));
      continue;
    }
    if (long_turns && (together == 1 || !short_turns)) {
      const int64_t pairs_end = some.first.begin + (body.size() & -2 * Map::S::kLanes);
      map_long_rows(map, row, table, {{some.first.begin, pairs_end}, together, gap}, ahead.offset);
      some.first.begin = pairs_end;
    }
    if (some.first.size()) map_columns(map, row, table, some, ahead.offset);
  }
  for (const Range edge : {Range{run.begin, body.begin}, Range{body.end, run.end}}) {
    for (int64_t n = 0; edge.size() && n < count; ++n) {
      map_edge(map, partition, table, {edge.begin + n * gap, edge.end + n * gap});
    }
  }
}

}  // namespace dnnl_norm::cpu
