// How an LRN problem is cut into tiles that fit in cache.
//
// Where the window has one axis with long rows, as across the channels of an NCHW image, a thread
// sweeps along that axis with a ring of just one window's rows. Otherwise it takes whole tiles, and
// sums the window one axis at a time. In place, tiles never cut a window's axis, so a tile can be
// as large as one image plane of 16 channels.
//
// A tile's squares go into a buffer with zeros where the window leaves the tensor. A window sum is
// then a few loads at fixed distances, with no test for borders. Short rows have no zeros between
// them, so that they make long runs, and the window masks what lies across their seams.
#pragma once

#include "common/lrn.h"
#include "cpu/range.h"

namespace dnnl_norm::cpu {

class LrnTiling {
 public:
  // Axis 0 is `outer`, the last is `inner`, and the window lies on those between.
  static constexpr int kMaxAxes = kMaxWindowAxes + 2;
  static constexpr int64_t kLongestJoinedRow = 512;

  struct Axis {
    int64_t extent, stride;         // In the tensor.
    int64_t before = 0, after = 0;  // The window's reach.
    int64_t tile, pitch;            // A tile's extent, and the stride in a buffer.

    int64_t taps() const { return before + after + 1; }
  };

  // A box in the tensor. `base` is where the tensor's first element would lie in a buffer.
  struct Box {
    Range range[kMaxAxes];
    int64_t base;
  };

  // False if the padding, which multiplies from axis to axis, would dwarf the tensor.
  static bool suits(const Lrn& args);

  LrnTiling(const Lrn& args, int threads);

  bool backward() const { return backward_; }
  // The window has one axis, with long rows, and a buffer holds only a window's worth of them.
  bool sweeps() const { return sweeps_; }
  bool joins_rows() const { return joins_rows_; }
  int tasks() const { return tasks_; }
  int64_t tiles() const { return tiles_; }
  int64_t buffer_size() const { return buffer_size_; }
  int last_window_axis() const { return rank_ - 2; }
  const Axis& axis(int index) const { return axes_[index]; }

  void locate(int64_t tile, Box& box) const;
  // Widens the box by the window, or the mirrored one, as far as the tensor goes.
  void widen(const Box& box, bool mirrored, Box& wider) const;
  // Whether the two leave the same zeros in a buffer.
  bool same_borders(const Box& a, const Box& b) const;
  int64_t tensor_offset(const Box& box) const;
  // From the box's first element in a buffer to just past its last.
  Range buffer_span(const Box& box) const;

  // Calls visit(range in the tensor, offset in a buffer) for each contiguous run.
  template <class Visit>
  DN_INLINE void for_each_run(const Box& box, Visit visit) const {
    const Axis& inner = axes_[rank_ - 1];
    const int run_axis = rank_ - 1 - (inner.tile == inner.extent) - joins_rows_;
    const int64_t length = box.range[run_axis].size() * axes_[run_axis].stride;
    int64_t at = tensor_offset(box), slot = buffer_span(box).begin, done[kMaxAxes];
    std::fill_n(done, run_axis, 0);
    for (int a = 0; a >= 0;) {
      visit(Range{at, at + length}, slot);
      for (a = run_axis - 1; a >= 0; --a) {
        at += axes_[a].stride;
        slot += axes_[a].pitch;
        if (++done[a] < box.range[a].size()) break;
        at -= done[a] * axes_[a].stride;
        slot -= done[a] * axes_[a].pitch;
        done[a] = 0;
      }
    }
  }

 private:
  int64_t halo(const Axis& axis) const { return (axis.before + axis.after) * (backward_ ? 2 : 1); }
  int64_t padded(const Axis& axis) const;
  int64_t volume() const;
  void choose_tile(int64_t numel, bool in_place);
  void choose_sweep(bool in_place);
  void lay_out_tile();

  int rank_, tasks_;
  bool backward_, sweeps_, joins_rows_ = false;
  Axis axes_[kMaxAxes];
  int64_t tiles_ = 1, margin_ = 0, buffer_size_;
};

}  // namespace dnnl_norm::cpu
