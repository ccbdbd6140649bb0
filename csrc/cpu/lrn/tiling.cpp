#include "cpu/lrn/tiling.h"

#include "cpu/tasks.h"

namespace dnnl_norm::cpu {
namespace {

constexpr int64_t kLine = 16;  // Floats in a cache line.
// Elements that suit the first two levels of cache.
constexpr int64_t kFirstLevel = 2048, kSecondLevel = 32768;
constexpr int64_t kRun = 4096;  // Contiguous elements that keep streaming stores efficient.
constexpr int64_t kShortestSweptRow = 512;

}  // namespace

bool LrnTiling::suits(const Lrn& args) {
  double growth = 1;
  for (int a = 0; a < args.axes; ++a) {
    const int64_t reach = std::min(std::max(args.before, args.after), args.extents[a] - 1);
    growth *= 1 + static_cast<double>(reach) / args.extents[a];
  }
  return growth < 8;  // Which holds for any window on three axes.
}

LrnTiling::LrnTiling(const Lrn& args, int threads)
    : rank_(args.axes + 2),
      backward_(args.grad_output),
      sweeps_(args.axes == 1 && args.inner >= kShortestSweptRow) {
  int64_t numel = 1;
  for (int a = rank_ - 1; a >= 0; --a) {
    Axis& axis = axes_[a];
    const bool windowed = a > 0 && a < rank_ - 1;
    axis.tile = axis.extent = windowed ? args.extents[a - 1] : a == 0 ? args.outer : args.inner;
    axis.stride = numel;
    numel *= axis.extent;
    if (windowed) {
      axis.before = std::min(args.before, axis.extent - 1);
      axis.after = std::min(args.after, axis.extent - 1);
    }
  }
  tasks_ = task_count(threads, 4 * numel);
  if (sweeps_) {
    choose_sweep(args.in_place());
  } else {
    choose_tile(numel, args.in_place());
    lay_out_tile();
  }
  for (int a = 0; a < rank_; ++a) tiles_ *= ceil_div(axes_[a].extent, axes_[a].tile);
  tasks_ = static_cast<int>(std::min<int64_t>(tasks_, tiles_));
}

void LrnTiling::choose_sweep(bool in_place) {
  Axis &outer = axes_[0], &rows = axes_[1], &inner = axes_[2];
  outer.tile = 1;
  const int64_t wanted = tasks_ == 1 ? 1 : ceil_div(8 * int64_t{tasks_}, outer.extent);
  const int64_t widest = std::min(std::clamp(inner.extent / wanted, 8 * kLine, kRun),
                                  std::max(kSecondLevel / rows.taps(), kLine));
  inner.tile = std::min(inner.extent, round_up(even_size(inner.extent, widest), kLine));
  if (!in_place) {
    const int64_t cuts = ceil_div(wanted, ceil_div(inner.extent, inner.tile));
    rows.tile = even_size(rows.extent, std::max(ceil_div(rows.extent, cuts), 4 * halo(rows)));
  }
  inner.pitch = 1;
  outer.pitch = 0;
  // An odd number of lines keeps a window's rows in different sets of the cache.
  rows.pitch = (ceil_div(inner.tile, kLine) | 1) * kLine;
  buffer_size_ = rows.taps() * rows.pitch + kLine;
}

void LrnTiling::lay_out_tile() {
  const Axis &last = axes_[last_window_axis()], &inner = axes_[rank_ - 1];
  const int64_t row = last.extent * inner.extent;
  // Masks cost less than a row's overhead until rows are long, or fill whole lines.
  const int64_t longest = row % kLine ? kLongestJoinedRow : 8 * kLine;
  joins_rows_ = last.tile == last.extent && inner.tile == inner.extent && row <= longest;

  int64_t pitch = 1;
  for (int a = rank_ - 1; a >= 0; --a) {
    Axis& axis = axes_[a];
    axis.pitch = pitch;
    margin_ += std::max(axis.before, axis.after) * pitch;
    pitch *= padded(axis);
    if (&axis != &last) continue;
    // Rows start on a cache line, unless they are joined or too short to be worth the gap.
    pitch = joins_rows_ ? row : pitch > 2 * kLine ? round_up(pitch, kLine) : pitch;
  }
  margin_ = round_up(margin_, kLine) + kLine;  // Sums round out to whole vectors at both ends.
  buffer_size_ = round_up(pitch, kLine) + 2 * margin_ + kLine;
}

// An axis that is not cut needs only a gap of zeros, which it shares with its next row.
int64_t LrnTiling::padded(const Axis& axis) const {
  return axis.tile + (axis.tile < axis.extent ? halo(axis) : std::max(axis.before, axis.after));
}

int64_t LrnTiling::volume() const {
  int64_t product = 1;
  for (int a = 0; a < rank_; ++a) product *= padded(axes_[a]);
  return product;
}

void LrnTiling::choose_tile(int64_t numel, bool in_place) {
  const int64_t most = numel / (8 * tasks_);  // Several tiles per task even out the loads.
  const int64_t budget = std::clamp(most, kFirstLevel, kSecondLevel);
  axes_[0].tile = 1;

  Axis& inner = axes_[rank_ - 1];
  const auto fit_inner = [&](int64_t room, int64_t least) {
    const int64_t fits = std::max(least, room / (volume() / inner.tile));
    inner.tile = std::min(inner.extent, round_up(even_size(inner.extent, fits), kLine));
  };
  const int64_t fewest_rows = std::min(axes_[1].extent, 4 * halo(axes_[1]) + 1);
  fit_inner(budget, std::clamp(most / fewest_rows, 8 * kLine, kRun));
  // Cutting a window's axis repeats work in the halos. In place, another tile overwrites them.
  for (int a = 1; !in_place && a <= last_window_axis(); ++a) {
    Axis& axis = axes_[a];
    if (volume() <= (a == 1 ? budget : 8 * budget)) break;
    const int64_t fits = budget / (volume() / padded(axis)) - halo(axis);
    axis.tile = even_size(axis.extent, std::max(fits, 4 * halo(axis)));
  }
  if (volume() > 8 * budget) fit_inner(8 * budget, kLine);
  axes_[0].tile = even_size(axes_[0].extent, std::min(budget, 2 * kRun) / volume());
}

void LrnTiling::locate(int64_t tile, Box& box) const {
  box.base = margin_;
  for (int a = rank_ - 1; a >= 0; --a) {
    const Axis& axis = axes_[a];
    int64_t first = 0;
    if (axis.tile < axis.extent) {
      const int64_t count = ceil_div(axis.extent, axis.tile);
      first = tile % count * axis.tile;
      tile /= count;
      box.base += (axis.before + (backward_ ? axis.after : 0) - first) * axis.pitch;
    }
    box.range[a] = {first, std::min(axis.extent, first + axis.tile)};
  }
}

void LrnTiling::widen(const Box& box, bool mirrored, Box& wider) const {
  wider.base = box.base;
  for (int a = 0; a < rank_; ++a) {
    const Axis& axis = axes_[a];
    const int64_t low = mirrored ? axis.after : axis.before, high = axis.before + axis.after - low;
    wider.range[a] = {std::max<int64_t>(0, box.range[a].begin - low),
                      std::min(axis.extent, box.range[a].end + high)};
  }
}

bool LrnTiling::same_borders(const Box& a, const Box& b) const {
  for (int index = 1; index <= last_window_axis(); ++index) {
    const Range &first = a.range[index], &second = b.range[index];
    const auto inside = [&](const Range& range) {
      const Axis& axis = axes_[index];
      return range.begin >= halo(axis) && range.begin + axis.tile + halo(axis) <= axis.extent;
    };
    if (first.begin != second.begin && !(inside(first) && inside(second))) return false;
  }
  return true;
}

int64_t LrnTiling::tensor_offset(const Box& box) const {
  int64_t offset = 0;
  for (int a = 0; a < rank_; ++a) offset += box.range[a].begin * axes_[a].stride;
  return offset;
}

Range LrnTiling::buffer_span(const Box& box) const {
  Range span{box.base, box.base + 1};
  for (int a = 0; a < rank_; ++a) {
    span.begin += box.range[a].begin * axes_[a].pitch;
    span.end += (box.range[a].end - 1) * axes_[a].pitch;
  }
  return span;
}

}  // namespace dnnl_norm::cpu
