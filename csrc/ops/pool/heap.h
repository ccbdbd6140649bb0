// The pool's memory. It knows nothing of torch, so that it can be tested alone.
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

// Places blocks in one range of addresses, by best fit with coalescing. The range is not reserved,
// which `ulimit -v` would count: a segment of it is mapped when a block first lies on it, and
// unmapped once it has been idle for some steps. Any thread may call any method.
class Heap {
 public:
  static constexpr size_t kGranule = 4 << 10;  // Blocks are multiples of this.
  static constexpr size_t kSegment = 2 << 20;  // One huge page.
  // Some libraries read a vector past either end of a buffer, and malloc lets them.
  static constexpr size_t kMargin = 64;
  static constexpr uint64_t kIdleSteps = 32;
  static constexpr unsigned char kPoison = 0xff;  // A NaN in every floating-point type.

  struct Options {
    bool huge_pages = false;
    bool poison = false;  // Fills each block as it is handed out, and as it comes back.
  };

  // `base` and `capacity` are multiples of kSegment.
  Heap(uintptr_t base, size_t capacity, Options options);

  // Null if the system refuses the memory, or has given the addresses to someone else.
  void* allocate(size_t bytes) noexcept;
  // False if `pointer` is not a live block. It allocates nothing, so it works with no memory left.
  bool free(void* pointer) noexcept;
  // Takes no lock. If false, `pointer` is not ours.
  bool covers(const void* pointer) const { return offset_of(pointer) < capacity_; }

  // Unmaps the segments that no block has lain on for kIdleSteps.
  void end_step() noexcept;
  // Returns every page that no block lies on.
  void release() noexcept;
  size_t mapped_bytes() const { return mapped_bytes_.load(std::memory_order_relaxed); }

  void before_fork() { mutex_.lock(); }
  void after_fork_in_parent() { mutex_.unlock(); }
  // A child that kept the idle pages would make its parent copy each of them in the next step.
  void after_fork_in_child() {
    unmap_idle(0);
    mutex_.unlock();
  }

 private:
  struct Block {
    size_t size;
    bool live;
  };
  struct Segment {
    bool mapped = false;
    uint32_t blocks = 0;
    uint64_t last_step = 0;
  };
  using Blocks = std::map<size_t, Block>;
  using Rank = std::tuple<bool, size_t, size_t>;  // Free blocks first, then by size and offset.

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
  bool map(size_t first, size_t end);
  void unmap_idle(uint64_t steps);
  void discard(size_t begin, size_t end);

  const uintptr_t base_;
  const size_t capacity_;
  const Options options_;
  std::mutex mutex_;
  Blocks blocks_;  // By offset. They tile the range.
  std::set<Rank> ranks_;
  std::vector<Segment> segments_;  // Up to the last one that is mapped.
  uint64_t step_ = 0;
  std::atomic<size_t> mapped_bytes_{0};
};

}  // namespace dnnl_norm::pool
