// The pool's memory. It knows nothing of torch, so that it can be tested alone.
// See NOTE [The pool] in allocator.h, whose rules 2 to 4 are kept here.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <tuple>
#include <vector>

namespace dnnl_norm::pool {

// Places blocks in one range of addresses. A block takes the smallest gap that fits it, and
// neighbouring gaps merge. The range is not reserved, since `ulimit -v` would count that: each
// segment of it is mapped only when a block needs it. Any thread may call any method.
class Heap {
 public:
  static constexpr size_t kGranule = 4 << 10;  // Blocks are multiples of this.
  static constexpr size_t kSegment = 2 << 20;  // One huge page.
  // Some libraries read a vector past either end of a buffer, which is harmless with malloc. So
  // this many bytes on each side of a block are mapped too.
  static constexpr size_t kMargin = 64;
  // The heap's clock runs only when a step ends. Memory that is unused for so long is returned.
  static constexpr uint64_t kIdleTicks = 512;
  static constexpr unsigned char kPoison = 0xff;  // A NaN in every floating-point type.

  struct Options {
    bool huge_pages = false;
    bool poison = false;  // Fills each block as it is handed out, and as it comes back.
  };

  // What becomes of the segments that a freed block leaves idle.
  enum class Idle { kKeepAll, kKeepRecurring };

  // `base` and `capacity` are multiples of kSegment.
  Heap(uintptr_t base, size_t capacity, Options options);

  // Null if the system refuses the memory, or has given the addresses to someone else.
  void* allocate(size_t bytes) noexcept;
  // False if `pointer` is not a live block. It allocates nothing, so it works with no memory left.
  bool free(void* pointer, Idle idle) noexcept;
  // Takes no lock. If false, `pointer` is not ours.
  bool covers(const void* pointer) const { return offset_of(pointer) < capacity_; }

  // Advances the clock, and returns the segments that have been idle for kIdleTicks.
  void end_step(uint64_t ticks) noexcept;
  // Returns the unused memory that only one step has needed.
  void trim() noexcept;
  // Returns all unused memory, and forgets which segments were recurring.
  void release() noexcept;

  size_t mapped_bytes() const { return mapped_.load(std::memory_order_relaxed) * kSegment; }
  size_t idle_bytes() const { return idle_.load(std::memory_order_relaxed) * kSegment; }

  void before_fork() { mutex_.lock(); }
  void after_fork_in_parent() { mutex_.unlock(); }
  // A child that kept the idle pages would make its parent copy each of them in the next step.
  void after_fork_in_child();

 private:
  // Moving a segment splits a mapping, and by default Linux allows a process 65,530 of them. In a
  // larger heap an idle segment is unmapped instead, and a fresh one takes its place.
  static constexpr size_t kMostSegmentsToMove = 16384;

  struct Block {
    size_t size;
    bool live;
    bool may_be_resident = false;  // For a gap: its pages have not been discarded since their use.
  };
  struct Segment {
    bool mapped = false;
    bool recurring = false;  // Two steps have needed it.
    uint32_t blocks = 0;     // How many live blocks lie on it.
    uint64_t last_use = 0;

    bool is_idle() const { return mapped && blocks == 0; }
  };
  // Counts the segments that were returned because only one step had needed them. A segment that a
  // later step maps in the place of one of them is recurring from the start.
  struct Returned {
    size_t in_this_step = 0, in_earlier_steps = 0;
    uint64_t last_time = 0;
  };
  using Blocks = std::map<size_t, Block>;
  using Rank = std::tuple<bool, size_t, size_t>;  // Gaps come first, then by size and by offset.

  static Rank rank(Blocks::const_iterator block) {
    return {block->second.live, block->second.size, block->first};
  }
  static size_t first_segment(size_t offset) { return (offset - kMargin) / kSegment; }
  static size_t end_segment(size_t end) { return (end + kMargin - 1) / kSegment + 1; }

  size_t offset_of(const void* pointer) const {
    return reinterpret_cast<uintptr_t>(pointer) - base_;
  }
  void* address(size_t offset) const { return reinterpret_cast<void*>(base_ + offset); }

  void add(size_t offset, Block block);
  void change(Blocks::iterator block, Block to);
  void join_next(Blocks::iterator block);

  // These take the indices of segments, from `first` up to `end`.
  bool map(size_t first, size_t end);
  bool map_fresh(size_t first, size_t end, int placement);
  bool move_pages(size_t from, size_t to);
  template <class Predicate>
  void unmap_idle(size_t first, size_t end, Predicate is_unwanted);
  void unmap_idle_unless_recurring(size_t first, size_t end);

  bool replaces_earlier_segment();
  void discard_gaps();
  bool discard(size_t begin, size_t end);

  const uintptr_t base_;
  const size_t capacity_;
  const Options options_;
  std::mutex mutex_;
  Blocks blocks_;  // Live blocks and gaps, by offset. Together they tile the range.
  std::set<Rank> ranks_;
  std::vector<Segment> segments_;
  Returned returned_;
  uint64_t now_ = 0;
  // These change only under the lock, but are read without it.
  std::atomic<size_t> mapped_{0}, idle_{0};  // In segments.
  std::atomic<bool> needs_trim_{false};
};

}  // namespace dnnl_norm::pool
