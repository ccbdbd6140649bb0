// The loops that visit a run of elements with their channels' coefficients.
//
// They step through memory in aligned vectors whatever the shape, so stores can stream and
// workspace bits fill whole bytes. Only the two ends of a run are partial.
//
// `Map` has Element, S, kRows and prefetch(index) as the Terms of sum_loops.h do, and an
// operator()(index, coefficients, count) that writes a vector's results.
#pragma once

#include "cpu/sum_loops.h"

namespace dnnl_norm::cpu {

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

template <class Map, class A>
DN_INLINE auto from_column(const Table<A>& table, int64_t column) {
  using S = typename Map::S;
  return Coefficients<S, Map::kRows>([&](int row)
                                         DN_LAMBDA { return S::load(table.row(row) + column); });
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
    map(run.begin, k.row, count);
    run.begin += count;
  }
}

// Visits the whole vectors from the aligned `i` up to `end`, and returns where it stopped.
template <class Map, class Visit>
DN_INLINE int64_t map_vectors(const Map& map, int64_t i, int64_t end, Lookahead ahead,
                              Visit visit) {
  constexpr int kLanes = Map::S::kLanes, kLine = 64 / sizeof(typename Map::Element);
  // The masks change nothing, but let the compiler drop the shifts of workspace bits.
  for (; i + 2 * kLanes <= end; i += 2 * kLanes) {
    map.prefetch(ahead(i));
    if (kLanes == kLine && !ahead.half_pace) map.prefetch(ahead(i + kLanes));
    visit(i & -kLanes);
    visit((i & -kLanes) + kLanes);
  }
  if (i + kLanes > end) return i;
  map.prefetch(ahead(i));
  visit(i & -kLanes);
  return i + kLanes;
}

template <class Map, class A>
DN_NOINLINE void map_planes(const Map map, const Partition& partition, const Table<A> table,
                            const Range run, const Lookahead ahead) {
  using S = typename Map::S;
  const int64_t inner = partition.shape.inner, channels = partition.shape.channels;
  int64_t i = run.begin, plane_end = (i / inner + 1) * inner, channel = i / inner % channels;
  while (i < run.end) {
    const Coefficients<S, Map::kRows> k(
        [&](int row) DN_LAMBDA { return S::broadcast(table.row(row)[channel]); });
    i = map_vectors(map, i, std::min(run.end, plane_end), ahead,
                    [&](int64_t index) DN_LAMBDA { map(index, k.row, Full{}); });
    const int64_t next = channel + 1 == channels ? 0 : channel + 1;
    if (i < std::min(run.end, plane_end)) {
      const auto both = straddling<Map>(table, channel, next, static_cast<int>(plane_end - i));
      map.prefetch(ahead(i));
      map(i & -S::kLanes, both.row, Full{});
      i += S::kLanes;
    }
    channel = next;
    plane_end += inner;
  }
}

template <class Map, class A>
DN_NOINLINE void map_columns(const Map map, int64_t period, const Table<A> table, const Range run,
                             const Lookahead ahead) {
  constexpr int kLanes = Map::S::kLanes;
  // A row's last vector may run into the next row, as the table does.
  for (int64_t i = run.begin, row = i - i % period; i < run.end; row += period) {
    const int64_t end = std::min(run.end, (row + period + kLanes - 1) & -kLanes);
    i = map_vectors(map, i, end, ahead, [&](int64_t index) DN_LAMBDA {
      map(index, from_column<Map>(table, index - row).row, Full{});
    });
  }
}

template <class Map, class A>
void map_run(const Map& map, const Partition& partition, const Table<A>& table, Range run,
             const Lookahead ahead) {
  const int64_t begin = std::min(run.end, round_up(run.begin, kMaxLanes));
  const Range body{begin, std::max(begin, run.end / kMaxLanes * kMaxLanes)};
  if (run.begin < body.begin) map_edge(map, partition, table, {run.begin, body.begin});
  if (partition.planar) {
    map_planes(map, partition, table, body, ahead);
  } else {
    map_columns(map, partition.period, table, body, ahead);
  }
  if (body.end < run.end) map_edge(map, partition, table, {body.end, run.end});
}

}  // namespace dnnl_norm::cpu
