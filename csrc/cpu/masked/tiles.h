// How a masked BatchNorm problem is cut up, and the order in which its phases run.
//
// A tile is a group of channels times a chunk of their positions, and a segment is up to 64
// neighbouring elements of a tile, with a bit for each. Every element of a segment lies in one of
// the tile's columns, which holds its coefficients and its sums. So one loop serves both layouts:
//
//   Long planes   A group is a few channels. The segments of one channel all share 64 columns.
//   Otherwise     A group's part of a row has a column per element. A segment holds whole planes,
//                 so the segments of one row have the same bits.
//
// Chunks depend on the shape alone, so sums have the same bits for any number of threads.
#pragma once

#include "cpu/batch_norm/channels.h"

namespace dnnl_norm::cpu::masked {

inline constexpr int kSegment = 64;
inline constexpr int64_t kColumns = 1024;

struct Segment {
  int64_t index, column;
  int size;
  uint64_t bits;
  Range ahead;  // What to prefetch meanwhile.

  DN_INLINE bool is_whole() const { return bits == ~uint64_t{0}; }
};

enum class Pass { kSum, kMap };

class Phases {
 public:
  virtual void sum(Range channels, int64_t chunk) = 0;
  // Takes at most kChannelBlock channels. `last` is false if they are about to be summed again.
  virtual void finish(Range channels, bool last) = 0;
  virtual void map(Range channels, int64_t chunk) = 0;

 protected:
  ~Phases() = default;
};

class Tiles {
 public:
  Tiles(Context& context, const BatchNormProblem& problem);

  double count() const { return static_cast<double>(count_); }
  // Where the first element of `channel` that counts is, if any does.
  int64_t first_counted(int64_t channel) const { return first_ + channel * shape_.inner; }

  bool planar() const { return words_; }
  int64_t columns(Range channels) const { return channels.size() * repeat_; }
  int64_t columns_per_channel() const { return repeat_; }
  bool should_stream(const void* output, int lanes, int64_t element_bytes) const;

  // Two sums per channel: those of a tile, from its columns', and then those of all chunks.
  void keep_sums(Range channels, int64_t chunk, const double* firsts, const double* seconds);
  void add_chunks(Range channels, double* firsts, double* seconds) const;

  // Sums and finishes `rounds` times, or only finishes if that is 0. Then maps, if `maps`.
  void run(Phases& phases, int rounds, bool maps);

  template <class Visit>
  DN_INLINE void for_each_segment(Range channels, int64_t chunk, Pass pass, Visit visit) const {
    const int64_t all = shape_.outer * pieces_, period = shape_.channels * shape_.inner;
    const int64_t width = channels.size() * shape_.inner, pieces = pieces_, most = segment_;
    const int64_t rows_ahead = width > 2 * kColumns ? 0 : ceil_div(kColumns, width);
    const int64_t steps_ahead = rows_ahead ? rows_ahead * pieces : kColumns / kSegment;
    const int64_t distance = rows_ahead ? rows_ahead * period : kColumns;
    const bool planar = words_, split = split_prefetch_;
    const int64_t first_half = pass == Pass::kMap ? pieces : 0;
    const Range steps = share(all, chunks_, chunk);
    int64_t start = steps.begin / pieces * period + channels.begin * shape_.inner;
    const int64_t planes = planar ? channels.size() : 1, extent = planar ? shape_.inner : width;
    int64_t row_step = steps.begin / pieces * pieces;
    for (; row_step < steps.end; row_step += pieces, start += period) {
      const Range own{std::max(steps.begin, row_step), std::min(steps.end, row_step + pieces)};
      for (int64_t plane = 0; plane < planes; ++plane) {
        for (int64_t step = own.begin; step < own.end; ++step) {
          const int64_t piece = step - row_step;
          int64_t ahead = distance, fetched = kSegment, its_step = step + steps_ahead;
          if (split) {
            fetched /= 2;
            ahead = width + (first_half - piece) * fetched;
            its_step = row_step + (first_half + piece) / 2;
          }
          if (its_step >= all || !word(its_step)) fetched = 0;
          const uint64_t bits = word(step);
          const int64_t begin = piece * kSegment, end = planar ? begin + 1 : width;
          for (int64_t at = begin; at < end; at += most) {
            const int size = static_cast<int>(std::min(most, extent - at));
            const int64_t index = start + plane * extent + at;
            visit(Segment{index,
                          plane * kSegment + at - begin,
                          size,
                          bits & ~0ull >> (kSegment - size),
                          {index + ahead, index + ahead + fetched}});
          }
        }
      }
    }
  }

 private:
  static uint64_t pack(const uint8_t* bytes, int64_t count);

  DN_INLINE uint64_t word(int64_t step) const {
    if (words_) return words_[step];
    const int64_t inner = shape_.inner;
    return (inner == 1 ? mask_[step] != 0 : pack(mask_ + step * inner, inner)) * copies_;
  }

  Range group(int64_t index) const {
    return {index * group_, std::min(shape_.channels, (index + 1) * group_)};
  }

  Context& context_;
  const Shape shape_;
  const uint8_t* const mask_;
  uint64_t* words_ = nullptr;  // The bits of each piece of a long plane.
  uint64_t copies_ = 0;        // A bit where each short plane starts in a segment.
  int64_t pieces_ = 1, segment_ = kSegment, repeat_ = kSegment;
  int64_t group_ = 1, groups_, chunks_;
  int64_t count_ = 0, first_;
  double* sums_ = nullptr;
  // Memory stays busy throughout: each pass over a group fetches half of each plane of the next.
  bool split_prefetch_ = false;
};

}  // namespace dnnl_norm::cpu::masked
