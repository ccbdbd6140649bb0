// A window's sum along one axis of a buffer. It is summed afresh for each element: a running sum
// would lose the small values next to a large one.
#pragma once

#include "cpu/simd/bundle.h"

namespace dnnl_norm::cpu {

// Where short rows follow each other with no gap of zeros, this tells which taps leave their row.
template <class A>
struct Seams {
  const A* positions = nullptr;  // Of each element along the axis, for `period` and a Bundle more.
  int64_t period = 0;            // A whole number of rows.
  int64_t extent = 0, before = 0;
};

// The usual window in channels-last: two neighbours on each side. With nothing left to run time,
// its loop stays in registers. If kSeams, a row is a whole number of bundles, so only a bundle's
// outer vectors can reach across a seam. It adds in the order that Window does.
template <class A, bool kSeams>
struct FiveNeighbours {
  const A* first;
  Seams<A> seams;
  int64_t position = 0;

  template <class B>
  DN_INLINE B at(int64_t slot) {
    using S = Simd<A>;
    const auto tap = [&](int step) DN_LAMBDA {
      B values = B::load(first + slot + 2 + step);
      if (!kSeams || step == 0) return values;
      constexpr int kLast = sizeof(B) / kVectorBytes - 1;
      auto& outer = values.part[step < 0 ? 0 : kLast];
      const auto places = S::load(seams.positions + position + (step < 0 ? 0 : kLast * S::kLanes));
      const auto inside = step < 0 ? S::less(S::broadcast(A(-1 - step)), places)
                                   : S::less(places, S::broadcast(A(seams.extent - step)));
      outer = S::select(inside, outer, S::broadcast(0));
      return values;
    };
    const B sum = tap(-2) + (tap(-1) + tap(0)) + (tap(1) + tap(2));
    if (kSeams && (position += sizeof(B) / sizeof(A)) == seams.extent) position = 0;
    return sum;
  }
};

template <class A>
class Window {
 public:
  Window(const A* first, int64_t pitch, int64_t taps, const Seams<A>& seams = {})
      : first_(first), pitch_(pitch), taps_(taps), seams_(seams) {}

  Window from(int64_t slot) const { return {first_ + slot, pitch_, taps_, seams_}; }

  // Calls visit(the quickest form of this window). `aligned` says that the slots of its bundles
  // will be multiples of their size.
  template <class Visit>
  DN_INLINE void in_quickest_form(bool aligned, Visit visit) const {
    constexpr int64_t kBundle = kMaxBundle * Simd<A>::kLanes;
    if (taps_ == 5 && pitch_ == 1) {
      if (!seams_.positions) return visit(FiveNeighbours<A, false>{first_});
      if (aligned && seams_.before == 2 && seams_.extent % kBundle == 0) {
        return visit(FiveNeighbours<A, true>{first_, seams_});
      }
    }
    visit(*this);
  }

  // Slots come in order. With seams, slot 0 starts a row.
  template <class B>
  DN_INLINE B at(int64_t slot) {
    if (!seams_.positions) {
      return add<B>(slot, [](const B& values, int64_t) DN_LAMBDA { return values; });
    }
    if (slot - period_start_ >= seams_.period) period_start_ += seams_.period;
    const B positions = B::load(seams_.positions + (slot - period_start_));
    return add<B>(slot, [&](const B& values, int64_t tap) DN_LAMBDA {
      using S = Simd<A>;
      const int64_t step = tap - seams_.before;
      if (step == 0) return values;
      const auto keep = [&](auto is_inside) DN_LAMBDA {
        return B::make([&](int n) DN_LAMBDA {
          return S::select(is_inside(positions.part[n]), values.part[n], S::broadcast(0));
        });
      };
      const auto limit = S::broadcast(static_cast<A>((step < 0 ? -1 : seams_.extent) - step));
      return step < 0 ? keep([&](auto position) DN_LAMBDA { return S::less(limit, position); })
                      : keep([&](auto position) DN_LAMBDA { return S::less(position, limit); });
    });
  }

 private:
  template <class B, class Filter>
  DN_INLINE B add(int64_t slot, Filter filter) const {
    const A* from = first_ + slot;
    B sum = filter(B::load(from), 0);
    int64_t tap = 1;
    for (; tap + 1 < taps_; tap += 2, from += 2 * pitch_) {
      sum =
          sum + (filter(B::load(from + pitch_), tap) + filter(B::load(from + 2 * pitch_), tap + 1));
    }
    return tap < taps_ ? sum + filter(B::load(from + pitch_), tap) : sum;
  }

  const A* first_;
  int64_t pitch_, taps_;
  Seams<A> seams_;
  int64_t period_start_ = 0;
};

}  // namespace dnnl_norm::cpu
