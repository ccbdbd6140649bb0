#include "ops/pool/heap.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <new>
#include <utility>

namespace dnnl_norm::pool {
namespace {

// Asks mmap for an exact address, without replacing what is there. A plain hint would not do: Linux
// 6.7 to 6.12 moves a hinted mapping unless its gap has room for one more huge page, and ours often
// fill their gaps exactly.
#ifdef MAP_FIXED_NOREPLACE
constexpr int kIfVacant = MAP_FIXED_NOREPLACE;
#else
constexpr int kIfVacant = 0;
#endif

}  // namespace

Heap::Heap(uintptr_t base, size_t capacity, Options options)
    : base_(base), capacity_(capacity), options_(options) {
  add(kGranule, {capacity - 2 * kGranule, false});  // The margins stay within the range.
}

void* Heap::allocate(size_t bytes) noexcept {
  if (bytes == 0 || bytes > capacity_) return nullptr;
  const size_t size = (bytes + kGranule - 1) / kGranule * kGranule;
  const std::lock_guard lock(mutex_);
  const auto best = ranks_.lower_bound({false, size, 0});
  if (best == ranks_.end() || std::get<bool>(*best)) return nullptr;
  const auto [live, room, offset] = *best;
  const size_t first = first_segment(offset), end = end_segment(offset + size);
  try {
    if (!map(first, end)) return nullptr;
    if (room > size) add(offset + size, {room - size, false, true});
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
  change(blocks_.find(offset), {size, true});
  for (size_t index = first; index < end; ++index) {
    Segment& segment = segments_[index];
    if (segment.blocks++ == 0) --idle_;
    segment.recurring |= std::exchange(segment.last_use, now_) != now_;
  }
  if (options_.poison) std::memset(address(offset), kPoison, size);
  return address(offset);
}

bool Heap::free(void* pointer, Idle idle) noexcept {
  const std::lock_guard lock(mutex_);
  const auto block = blocks_.find(offset_of(pointer));
  if (block == blocks_.end() || !block->second.live) return false;
  const size_t offset = block->first, size = block->second.size;
  const size_t first = first_segment(offset), end = end_segment(offset + size);
  if (options_.poison) std::memset(pointer, kPoison, size);
  for (size_t index = first; index < end; ++index) {
    Segment& segment = segments_[index];
    if (--segment.blocks == 0) ++idle_;
    if (segment.recurring) {
      segment.last_use = now_;
    } else {
      needs_trim_ = true;
    }
  }
  change(block, {size, false, true});
  join_next(block);
  if (block != blocks_.begin()) join_next(std::prev(block));
  if (idle == Idle::kKeepRecurring) unmap_idle_unless_recurring(first, end);
  return true;
}

void Heap::end_step(uint64_t ticks) noexcept {
  const std::lock_guard lock(mutex_);
  if (returned_.in_this_step) {
    returned_ = {0, returned_.in_earlier_steps + returned_.in_this_step, now_};
  }
  now_ += ticks;
  if (now_ - returned_.last_time >= kIdleTicks) returned_ = {};
  unmap_idle(0, segments_.size(),
             [&](const Segment& segment) { return now_ - segment.last_use >= kIdleTicks; });
}

void Heap::trim() noexcept {
  if (!needs_trim_.load(std::memory_order_relaxed)) return;
  const std::lock_guard lock(mutex_);
  needs_trim_ = false;
  unmap_idle_unless_recurring(0, segments_.size());
  discard_gaps();
}

void Heap::release() noexcept {
  const std::lock_guard lock(mutex_);
  unmap_idle(0, segments_.size(), [](const Segment&) { return true; });
  for (Segment& segment : segments_) segment.recurring = false, segment.last_use = now_;
  returned_ = {};
  discard_gaps();
}

void Heap::after_fork_in_child() {
  unmap_idle(0, segments_.size(), [](const Segment&) { return true; });
  mutex_.unlock();
}

// Changes nothing if it throws.
void Heap::add(size_t offset, Block block) {
  std::set<Rank> entry{{block.live, block.size, offset}};
  blocks_.emplace(offset, block);
  ranks_.merge(entry);
}

void Heap::change(Blocks::iterator block, Block to) {
  auto entry = ranks_.extract(rank(block));
  block->second = to;
  entry.value() = rank(block);
  ranks_.insert(std::move(entry));
}

// Does nothing unless both are gaps.
void Heap::join_next(Blocks::iterator block) {
  const auto next = std::next(block);
  if (next == blocks_.end() || block->second.live || next->second.live) return;
  change(block, {block->second.size + next->second.size, false, true});
  ranks_.erase(rank(next));
  blocks_.erase(next);
}

// Maps those of the segments that are not mapped yet. They take over the pages of idle segments
// while there are any, so the heap grows only when every segment is in use.
bool Heap::map(size_t first, size_t end) {
  const auto is_mapped = [&](size_t index) {
    return index < segments_.size() && segments_[index].mapped;
  };
  // Blocks prefer low addresses, so the highest idle segment is the least likely to be missed.
  size_t donor = segments_.size();
  const auto find_donor = [&] {
    while (donor > 0) {
      if (segments_[--donor].is_idle() && (donor < first || donor >= end)) return true;
    }
    return false;
  };
  for (size_t index = first; index < end;) {
    if (is_mapped(index)) {
      ++index;
      continue;
    }
    size_t stop = index + 1;
    while (stop < end && !is_mapped(stop)) ++stop;
    if (!map_fresh(index, stop, kIfVacant)) return false;
    const auto give_up = [&] { munmap(address(index * kSegment), (stop - index) * kSegment); };
    try {
      segments_.resize(std::max(stop, segments_.size()));
    } catch (const std::bad_alloc&) {
      return give_up(), false;
    }
    for (; index < stop; ++index) {
      if (!find_donor()) {
        segments_[index] = {true, replaces_earlier_segment(), 0, now_};
      } else if (move_pages(donor, index)) {
        segments_[index] = std::exchange(segments_[donor], {});
        continue;
      } else if (map_fresh(index, index + 1, MAP_FIXED)) {  // A failed move may have unmapped it.
        segments_[index] = segments_[donor];
        unmap_idle(donor, donor + 1, [](const Segment&) { return true; });
      } else {
        return give_up(), false;
      }
      ++mapped_, ++idle_;
    }
  }
  return true;
}

bool Heap::map_fresh(size_t first, size_t end, int placement) {
  void* const wanted = address(first * kSegment);
  const size_t bytes = (end - first) * kSegment;
  void* const got =
      mmap(wanted, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | placement, -1, 0);
  if (got != wanted) {
    if (got != MAP_FAILED) munmap(got, bytes);  // The system took the address for a hint.
    return false;
  }
#ifdef MADV_HUGEPAGE
  if (options_.huge_pages) madvise(got, bytes, MADV_HUGEPAGE);  // Only advice: may fail.
#endif
  return true;
}

// Only page tables change, so nothing is copied, and the pages do not fault again.
bool Heap::move_pages([[maybe_unused]] size_t from, [[maybe_unused]] size_t to) {
#ifdef MREMAP_FIXED
  return mapped_ <= kMostSegmentsToMove &&
         mremap(address(from * kSegment), kSegment, kSegment, MREMAP_MAYMOVE | MREMAP_FIXED,
                address(to * kSegment)) != MAP_FAILED;
#else
  return false;
#endif
}

template <class Predicate>
void Heap::unmap_idle(size_t first, size_t end, Predicate is_unwanted) {
  if (idle_ == 0) return;
  const auto goes = [&](const Segment& segment) {
    return segment.is_idle() && is_unwanted(segment);
  };
  const auto last = segments_.begin() + end;
  for (auto start = segments_.begin() + first; start != last;) {
    start = std::find_if(start, last, goes);
    const auto stop = std::find_if_not(start, last, goes);
    const size_t count = stop - start;
    // This fails if it would split a mapping when the process already has too many.
    if (count && munmap(address((start - segments_.begin()) * kSegment), count * kSegment) == 0) {
      std::fill(start, stop, Segment{});
      mapped_ -= count, idle_ -= count;
    }
    start = stop;
  }
}

void Heap::unmap_idle_unless_recurring(size_t first, size_t end) {
  const size_t before = mapped_;
  unmap_idle(first, end, [](const Segment& segment) { return !segment.recurring; });
  returned_.in_this_step += before - mapped_;
}

// Counts a fresh segment against those that were returned. One that this very step returned comes
// first, since mapping it again shows no need in a second step.
bool Heap::replaces_earlier_segment() {
  if (returned_.in_this_step) return --returned_.in_this_step, false;
  if (returned_.in_earlier_steps) return --returned_.in_earlier_steps, true;
  return false;
}

// Once idle segments are unmapped, a gap has pages only on the two segments that it shares with its
// neighbours. This returns those pages, unless their segment is recurring.
void Heap::discard_gaps() {
  for (const auto& [live, size, offset] : ranks_) {
    if (live) break;
    bool& may_be_resident = blocks_.find(offset)->second.may_be_resident;
    if (!may_be_resident) continue;
    const size_t end = offset + size, head_end = std::min(end, (offset / kSegment + 1) * kSegment);
    const bool head_is_gone = discard(offset, head_end);
    const bool tail_is_gone = discard(std::max(head_end, (end - 1) / kSegment * kSegment), end);
    may_be_resident = !(head_is_gone && tail_is_gone);
  }
}

// Returns the whole pages of a range within one segment, and leaves their addresses mapped. False
// if the segment is recurring, and so keeps its pages.
bool Heap::discard(size_t begin, size_t end) {
  const size_t page = sysconf(_SC_PAGESIZE), index = begin / kSegment;
  begin = (begin + page - 1) / page * page;
  end = end / page * page;
  if (begin >= end || index >= segments_.size() || !segments_[index].mapped) return true;
  if (segments_[index].recurring) return false;
  madvise(address(begin), end - begin, MADV_DONTNEED);
  return true;
}

}  // namespace dnnl_norm::pool
