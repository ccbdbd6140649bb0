// A thread's arrays for one tile, with an entry for each column, and how values get between those
// and the groups or channels that the columns belong to.
#pragma once

#include "cpu/norm/formulas.h"
#include "cpu/norm/small_planes/tiling.h"

namespace dnnl_norm::cpu::small_planes {

// Loops may run this far past an array's last column.
inline constexpr int64_t kPadding = kMaxBundle * kMaxLanes;

// So many values are added up in the compute type, and then those sums in double.
template <class A>
inline constexpr int64_t kLongestSum = 32 * Simd<A>::kLanes;

// Calls visit(column, count) for each vector of a row.
template <class A, class Visit>
DN_INLINE void for_each_vector(int64_t columns, Visit visit) {
  constexpr int kLanes = Simd<A>::kLanes;
  int64_t column = 0;
  for (; column + kLanes <= columns; column += kLanes) visit(column, Full{});
  if (column < columns) visit(column, static_cast<int>(columns - column));
}

// Runs a staged activation's formula on a row.
template <class A>
DN_INLINE void run_formula_on_row(Formula<A> formula, A* z, A* dy, int64_t columns) {
  using Value = typename Simd<A>::Value;
  run_formula(formula, reinterpret_cast<Value*>(z), reinterpret_cast<Value*>(dy),
              static_cast<int>(ceil_div(columns, Simd<A>::kLanes)));
}

// Cuts one allocation into arrays. Without memory, it only adds up their sizes.
class Arena {
 public:
  explicit Arena(char* memory = nullptr) : start_(reinterpret_cast<uintptr_t>(memory)) {}

  template <class T>
  T* take(int64_t count) {
    T* const array = reinterpret_cast<T*>(start_ + used_);
    used_ += round_up((count + kPadding) * sizeof(T), 64);
    return array;
  }

  int64_t used() const { return used_; }

 private:
  uintptr_t start_;
  int64_t used_ = 0;
};

// Has each task make a Worker(tiling, arguments..., arena), and call its run(job) for each job.
template <class Worker, class... Arguments>
void run_each_job(Context& context, const Tiling& tiling, const Arguments&... arguments) {
  Arena sizes;
  Worker(tiling, arguments..., sizes);
  char* const memory = context.allocate<char>(tiling.tasks * sizes.used());
  run_tasks(context, tiling.tasks, [&](int task) {
    Arena arena(memory + task * sizes.used());
    const Worker worker(tiling, arguments..., arena);
    tiling.for_each_job(task, [&](const Job& job) { worker.run(job); });
  });
}

template <template <class, Walk> class Worker, class T, class... Arguments>
void run_workers(Context& context, const Tiling& tiling, const Arguments&... arguments) {
  switch (tiling.walk) {
    case Walk::kRows:
      return run_each_job<Worker<T, Walk::kRows>>(context, tiling, arguments...);
    case Walk::kGroups:
      return run_each_job<Worker<T, Walk::kGroups>>(context, tiling, arguments...);
    case Walk::kPlanes:
      return run_each_job<Worker<T, Walk::kPlanes>>(context, tiling, arguments...);
  }
}

// Adds up each of `count` spans of columns.
template <class A>
void sum_spans(const A* columns, int64_t span, int64_t count, double* sums);

// Writes each of `count` values, times `factor`, to its span of columns, and zeros after the last.
template <class From, class A>
void fill_spans(const From* values, double factor, int64_t span, int64_t count, A* columns);

template <class A>
struct TwoSums {
  typename Simd<A>::Value first, second;
};

// Where a vector is in a tile. A cell is one channel of one sample.
template <class A, Walk kWalk>
struct Place {
  using S = Simd<A>;

  int64_t column, group = 0, cell = 0;  // The last two are set only if the walk goes by them.

  // The lanes' values, from an array that is laid out for this walk.
  DN_INLINE typename S::Value of_group(const A* array) const {
    return kWalk == Walk::kRows ? S::load(array + column) : S::broadcast(array[group]);
  }
  DN_INLINE typename S::Value of_channel(const A* array) const {
    return kWalk == Walk::kPlanes ? S::broadcast(array[cell]) : S::load(array + column);
  }

  // Adds to an array of the channels' sums, in which a plane has a vector or a column has an entry.
  template <class Count>
  DN_INLINE void add_to_channel(A* sums, typename S::Value terms, Count count) const {
    A* const to = sums + (kWalk == Walk::kPlanes ? cell * S::kLanes : column);
    S::store(to, S::load(to) + terms, count);
  }
};

// The loops over a tile's columns. They call visit(place, count) for each vector.
template <class A, Walk kWalk>
struct Loops {
  using S = Simd<A>;
  using At = Place<A, kWalk>;

  int64_t inner, group_size, span, groups;

  Loops(const Tiling& tiling, const Tile& tile)
      : inner(tiling.shape.inner),
        group_size(tiling.group_size),
        span(tiling.span),
        groups(tile.groups.size()) {}

  // Lays out a value for each group.
  void spread(const double* values, double factor, A* array) const {
    fill_spans(values, factor, kWalk == Walk::kRows ? span : 1, groups, array);
  }

  bool are_vectors_aligned() const {
    return kWalk == Walk::kRows || (kWalk == Walk::kGroups ? span : inner) % kMaxLanes == 0;
  }

  template <class Visit>
  DN_INLINE void for_each(Visit visit) const {
    if constexpr (kWalk == Walk::kRows) {
      along(At{0}, groups * span, visit);
    } else if constexpr (kWalk == Walk::kGroups) {
      for (int64_t group = 0; group < groups; ++group) along(At{group * span, group}, span, visit);
    } else {
      for (int64_t group = 0, cell = 0; group < groups; ++group) {
        for (; cell < (group + 1) * group_size; ++cell)
          along(At{cell * inner, group, cell}, inner, visit);
      }
    }
  }

  // Adds up the TwoSums that the visitor returns, for each group. Its places have no cell.
  // `scratch` has two arrays for the columns.
  template <class Visit>
  DN_INLINE void sum(A* const (&scratch)[2], double* firsts, double* seconds, Visit visit) const {
    if constexpr (kWalk == Walk::kRows) {
      A *const first_columns = scratch[0], *const second_columns = scratch[1];
      for_each([&](At at, auto count) DN_LAMBDA {
        const TwoSums<A> terms = visit(at, count);
        S::store(first_columns + at.column, terms.first);
        S::store(second_columns + at.column, terms.second);
      });
      sum_spans(first_columns, span, groups, firsts);
      sum_spans(second_columns, span, groups, seconds);
    } else {
      sum_in_pieces(span, kLongestSum<A>, firsts, seconds,
                    [&](int64_t group, Range piece) DN_LAMBDA {
                      return sum_along(At{group * span + piece.begin, group}, piece.size(), visit);
                    });
    }
  }

  // The same for a visitor that takes the place at which each plane starts.
  template <class Visit>
  DN_INLINE void sum_planes(double* firsts, double* seconds, Visit visit) const {
    constexpr int64_t kMostPlanes = kLongestSum<A> / S::kLanes;
    sum_in_pieces(group_size, kMostPlanes, firsts, seconds,
                  [&](int64_t group, Range piece) DN_LAMBDA {
                    TwoSums<A> sums{};
                    for (int64_t cell = group * group_size + piece.begin;
                         cell < group * group_size + piece.end; ++cell) {
                      const TwoSums<A> terms = visit(At{cell * inner, group, cell});
                      sums.first += terms.first, sums.second += terms.second;
                    }
                    return sums;
                  });
  }

  // Adds up, lane by lane, what the visitor returns for so many columns from `start` on.
  template <class Visit>
  static DN_INLINE TwoSums<A> sum_along(At start, int64_t columns, Visit visit) {
    TwoSums<A> sums{};
    along(start, columns, [&](At at, auto count) DN_LAMBDA {
      const TwoSums<A> terms = visit(at, count);
      sums.first += only(terms.first, count), sums.second += only(terms.second, count);
    });
    return sums;
  }

 private:
  template <class Visit>
  static DN_INLINE void along(At start, int64_t columns, Visit visit) {
    for_each_vector<A>(columns, [&](int64_t column, auto count) DN_LAMBDA {
      visit(At{start.column + column, start.group, start.cell}, count);
    });
  }

  // Adds up sum_piece(group, piece) in double, over pieces of each group that are at most
  // `longest`.
  template <class SumPiece>
  DN_INLINE void sum_in_pieces(int64_t length, int64_t longest, double* firsts, double* seconds,
                               SumPiece sum_piece) const {
    for (int64_t group = 0; group < groups; ++group) {
      double first = 0, second = 0;
      for (int64_t begin = 0; begin < length; begin += longest) {
        const TwoSums<A> sums = sum_piece(group, Range{begin, std::min(length, begin + longest)});
        first += S::total(sums.first), second += S::total(sums.second);
      }
      firsts[group] = first, seconds[group] = second;
    }
  }

  static DN_INLINE typename S::Value only(typename S::Value values, Full) { return values; }
  static DN_INLINE typename S::Value only(typename S::Value values, int count) {
    return S::select(S::first_lanes(count), values, S::broadcast(0));
  }
};

// What forward and backward both need for a tile.
template <class A>
class Coefficients {
 public:
  using S = Simd<A>;
  using Value = typename S::Value;

  A *weight, *bias, *slope;     // Laid out for Place::of_channel.
  double *mean, *variance;      // For each group.
  A *center, *invstd, *offset;  // From those two, laid out for Place::of_group.

  Coefficients(const Tiling& tiling, Arena& arena);

  // Sets `weight`, `bias` if it is wanted, and `slope` if the activation is learned.
  void load_parameters(const Tiling& tiling, const NormProblem& problem, const Job& job,
                       bool wants_bias) const;
  // Sets `mean` and `variance` to those that came with the call.
  void load_moments(const NormProblem& problem, const Tile& tile) const;
  // Sets `center`, `invstd` and `offset` from those.
  void spread_moments(const Tiling& tiling, const Tile& tile, double eps) const;

  // Gives xhat. As in Affine, `offset` makes up for the rounding of the mean.
  template <class At>
  DN_INLINE Value normalize(Value x, At at) const {
    return S::fma(x - at.of_group(center), at.of_group(invstd), at.of_group(offset));
  }

  template <class At>
  DN_INLINE Value scale_and_shift(Value xhat, At at) const {
    return S::fma(xhat, at.of_channel(weight), at.of_channel(bias));
  }

 private:
  double* values_;  // On their way to the columns.
};

}  // namespace dnnl_norm::cpu::small_planes
