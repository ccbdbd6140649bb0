#include "ops/pool/heap.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <new>

namespace dnnl_norm::pool {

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
    if (room > size) add(offset + size, {room - size, false});
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
  change(blocks_.find(offset), {size, true});
  for (size_t index = first; index < end; ++index) ++segments_[index].blocks;
  if (options_.poison) std::memset(address(offset), kPoison, size);
  return address(offset);
}

bool Heap::free(void* pointer) noexcept {
  const std::lock_guard lock(mutex_);
  const auto block = blocks_.find(offset_of(pointer));
  if (block == blocks_.end() || !block->second.live) return false;
  const size_t offset = block->first, size = block->second.size;
  if (options_.poison) std::memset(pointer, kPoison, size);
  for (size_t index = first_segment(offset); index < end_segment(offset + size); ++index) {
    --segments_[index].blocks;
    segments_[index].last_step = step_;
  }
  change(block, {size, false});
  join_next(block);
  if (block != blocks_.begin()) join_next(std::prev(block));
  return true;
}

void Heap::end_step() noexcept {
  if (mapped_bytes() == 0) return;
  const std::lock_guard lock(mutex_);
  ++step_;
  unmap_idle(kIdleSteps);
}

void Heap::release() noexcept {
  const std::lock_guard lock(mutex_);
  unmap_idle(0);
  // What is left of a free block lies on the segments that it shares with its two neighbours.
  for (const auto& [offset, block] : blocks_) {
    if (block.live) continue;
    const size_t end = offset + block.size;
    const size_t head_end = std::min(end, (offset / kSegment + 1) * kSegment);
    discard(offset, head_end);
    discard(std::max(head_end, (end - 1) / kSegment * kSegment), end);
  }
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

// Does nothing unless both are free.
void Heap::join_next(Blocks::iterator block) {
  const auto next = std::next(block);
  if (next == blocks_.end() || block->second.live || next->second.live) return;
  change(block, {block->second.size + next->second.size, false});
  ranks_.erase(rank(next));
  blocks_.erase(next);
}

bool Heap::map(size_t first, size_t end) {
  const auto is_mapped = [&](size_t index) {
    return index < segments_.size() && segments_[index].mapped;
  };
  for (size_t stop; first < end; first = stop) {
    stop = first + 1;
    if (is_mapped(first)) continue;
    while (stop < end && !is_mapped(stop)) ++stop;
    if (stop > segments_.capacity()) segments_.reserve(std::max(stop, 2 * segments_.size()));
    void* const wanted = address(first * kSegment);
    const size_t bytes = (stop - first) * kSegment;
    // Without MAP_FIXED the address is a hint, and nobody else's mapping is ever replaced.
    void* const got =
        mmap(wanted, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (got != wanted) {
      if (got != MAP_FAILED) munmap(got, bytes);
      return false;
    }
#ifdef MADV_HUGEPAGE
    if (options_.huge_pages) madvise(got, bytes, MADV_HUGEPAGE);  // Only advice: may fail.
#endif
    segments_.resize(std::max(stop, segments_.size()));
    std::fill(segments_.begin() + first, segments_.begin() + stop, Segment{true, 0, step_});
    mapped_bytes_ += bytes;
  }
  return true;
}

void Heap::unmap_idle(uint64_t steps) {
  const auto is_idle = [&](const Segment& segment) {
    return segment.mapped && segment.blocks == 0 && step_ - segment.last_step >= steps;
  };
  for (auto first = segments_.begin(), end = segments_.end(); first != end;) {
    first = std::find_if(first, end, is_idle);
    const auto stop = std::find_if_not(first, end, is_idle);
    const size_t bytes = (stop - first) * kSegment;
    // Splitting a mapping fails at the system's limit on their number.
    if (bytes && munmap(address((first - segments_.begin()) * kSegment), bytes) == 0) {
      std::fill(first, stop, Segment{});
      mapped_bytes_ -= bytes;
    }
    first = stop;
  }
  while (!segments_.empty() && !segments_.back().mapped) segments_.pop_back();
}

// Returns the whole pages of a range within one segment, and leaves their addresses mapped.
void Heap::discard(size_t begin, size_t end) {
  const size_t page = sysconf(_SC_PAGESIZE), index = begin / kSegment;
  begin = (begin + page - 1) / page * page;
  end = end / page * page;
  if (begin < end && index < segments_.size() && segments_[index].mapped) {
    madvise(address(begin), end - begin, MADV_DONTNEED);
  }
}

}  // namespace dnnl_norm::pool
