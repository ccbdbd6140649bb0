// Holds the pool's heap to a simple model, over seeded sequences. Takes the name of a check.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <string>
#include <thread>

#include "ops/pool/heap.h"

#define CHECK(condition) \
  ((condition) ? void() : (std::printf("line %d: %s\n", __LINE__, #condition), std::exit(1)))

// The linker sends the heap's calls here.
extern "C" {
void* __real_mmap(void*, size_t, int, int, int, off_t);
void* __real_mremap(void*, size_t, size_t, int, ...);

bool refuses_moves = false;

// Like Linux 6.7 to 6.12 at their worst, this ignores an address that is only a hint.
void* __wrap_mmap(void* address, size_t bytes, int protection, int flags, int file, off_t offset) {
  const bool is_hint = !(flags & (MAP_FIXED | MAP_FIXED_NOREPLACE));
  return __real_mmap(is_hint ? nullptr : address, bytes, protection, flags, file, offset);
}

// Linux unmaps the destination before it can fail.
void* __wrap_mremap(void* from, size_t bytes, size_t new_bytes, int flags, void* to) {
  if (!refuses_moves) return __real_mremap(from, bytes, new_bytes, flags, to);
  munmap(to, new_bytes);
  return MAP_FAILED;
}
}

namespace {

using dnnl_norm::pool::Heap;
constexpr size_t kGranule = Heap::kGranule, kSegment = Heap::kSegment, kMargin = Heap::kMargin;
constexpr size_t kSegments = 24, kCapacity = kSegments * kSegment;

// The middle of a wide gap, which other mappings fill from one end.
uintptr_t vacant_range() {
  constexpr size_t kWide = size_t{8} << 30;
  void* gap = mmap(nullptr, kWide, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  CHECK(gap != MAP_FAILED && munmap(gap, kWide) == 0);
  return (reinterpret_cast<uintptr_t>(gap) + kWide / 2) / kSegment * kSegment;
}

bool is_mapped(uintptr_t page) { return msync(reinterpret_cast<void*>(page), 1, MS_ASYNC) == 0; }

// A block that bears its owner's mark in every granule.
struct Marked {
  unsigned char* data;
  size_t bytes;
  unsigned char mark;

  void write() const {
    for (size_t at = 0; at < bytes; at += kGranule) data[at] = mark;
    data[bytes - 1] = mark;
  }
  void check() const {
    for (size_t at = 0; at < bytes; at += kGranule) CHECK(data[at] == mark);
    CHECK(data[bytes - 1] == mark);
  }
};

size_t random_size(std::mt19937& random) {
  const size_t scale = size_t{1} << (12 + random() % 12);
  return random() % 2 ? scale : 1 + random() % scale;
}

constexpr auto kKeepAll = Heap::Idle::kKeepAll, kKeepRecurring = Heap::Idle::kKeepRecurring;

// Knows only the live blocks, and works out the rest from them each time.
struct Model {
  std::map<size_t, size_t> live;  // Offset to end.

  size_t allocate(size_t bytes) {
    const size_t size = (bytes + kGranule - 1) / kGranule * kGranule;
    size_t best = 0, best_room = SIZE_MAX, from = kGranule;
    const auto consider = [&](size_t to) {
      if (to - from >= size && to - from < best_room) best = from, best_room = to - from;
    };
    for (const auto& [offset, end] : live) consider(offset), from = end;
    consider(kCapacity - kGranule);
    if (best) live[best] = best + size;
    return best;
  }

  std::set<size_t> segments_in_use() const {
    std::set<size_t> segments;
    for (const auto& [offset, end] : live) {
      for (size_t at = (offset - kMargin) / kSegment; at * kSegment < end + kMargin; ++at) {
        segments.insert(at);
      }
    }
    return segments;
  }
};

void follow_model(unsigned seed) {
  std::mt19937 random(seed);
  const uintptr_t base = vacant_range();
  Heap heap(base, kCapacity, {});
  Model model;
  std::vector<Marked> blocks;
  int refused = 0, shrunk = 0;
  for (int turn = 0; turn < 3000; ++turn) {
    const unsigned choice = random() % 100, allocating = turn / 500 % 2 ? 25 : 70;
    const size_t before = heap.mapped_bytes();
    if (choice < allocating) {
      const size_t bytes = random_size(random), offset = model.allocate(bytes);
      auto* data = static_cast<unsigned char*>(heap.allocate(bytes));
      CHECK(reinterpret_cast<uintptr_t>(data) == (offset ? base + offset : 0));
      refused += !data;
      if (!data) continue;
      CHECK(heap.mapped_bytes() == std::max(before, model.segments_in_use().size() * kSegment));
      blocks.push_back({data, bytes, static_cast<unsigned char>(1 + random() % 255)});
      blocks.back().write();
    } else if (choice < 85 && !blocks.empty()) {
      std::swap(blocks[random() % blocks.size()], blocks.back());
      const Marked block = blocks.back();
      blocks.pop_back();
      block.check();
      const auto idle = random() % 2 ? kKeepAll : kKeepRecurring;
      CHECK(!heap.free(block.data + 1, idle) && heap.free(block.data, idle));
      CHECK(!heap.free(block.data, idle));
      CHECK(idle == kKeepRecurring || heap.mapped_bytes() == before);
      model.live.erase(reinterpret_cast<uintptr_t>(block.data) - base);
    } else if (choice < 99) {
      choice % 2 ? heap.trim() : heap.end_step(1 + random() % Heap::kIdleTicks);
      shrunk += heap.mapped_bytes() < before;
    } else {
      heap.release();
      CHECK(heap.idle_bytes() == 0);
    }
    const std::set<size_t> in_use = model.segments_in_use();
    size_t mapped = 0;
    for (size_t at = 0; at < kSegments; ++at) {
      mapped += is_mapped(base + at * kSegment);
      CHECK(!in_use.count(at) || is_mapped(base + at * kSegment));
    }
    CHECK(heap.mapped_bytes() == mapped * kSegment);
    CHECK(heap.idle_bytes() == (mapped - in_use.size()) * kSegment);
  }
  CHECK(refused > 0 && shrunk > 0);
  for (const Marked& block : blocks) block.check(), CHECK(heap.free(block.data, kKeepAll));
  heap.release();
  CHECK(heap.mapped_bytes() == 0 && heap.allocate(kCapacity - 2 * kGranule));
}

void keep_what_two_steps_need() {
  Heap heap(vacant_range(), kCapacity, {});
  // The segments that stay after a step of two calls, each of which needs so many.
  const auto kept_after = [&](size_t segments) {
    heap.end_step(1);
    for (int call = 0; call < 2; ++call) {
      CHECK(heap.free(heap.allocate(segments * kSegment - 2 * kGranule), kKeepAll));
      heap.trim();
    }
    return heap.mapped_bytes() / kSegment;
  };
  CHECK(kept_after(4) == 0 && kept_after(4) == 4);
  CHECK(kept_after(10) == 4 && kept_after(2) == 4 && kept_after(8) == 8);
  heap.end_step(Heap::kIdleTicks - 1);
  CHECK(heap.mapped_bytes() == 8 * kSegment && kept_after(3) == 0);
  heap.release();
  CHECK(kept_after(3) == 0 && kept_after(3) == 3);
}

void move_idle_pages_with_their_contents() {
  Heap heap(vacant_range(), kCapacity, {});
  auto* first = static_cast<unsigned char*>(heap.allocate(3 * kSegment));
  std::memset(first, 7, 3 * kSegment);
  CHECK(heap.allocate(kGranule) && heap.free(first, kKeepAll));
  auto* larger = static_cast<unsigned char*>(heap.allocate(4 * kSegment));
  CHECK(larger > first + 3 * kSegment && heap.mapped_bytes() == 5 * kSegment);
  CHECK(larger[kSegment] == (refuses_moves ? 0 : 7));
}

// Each thread frees what others have allocated.
void share_between_threads() {
  Heap heap(vacant_range(), 8 * kCapacity, {});
  std::atomic<Marked*> slots[8] = {};
  const auto work = [&](unsigned seed) {
    std::mt19937 random(seed);
    for (int turn = 0; turn < 1500; ++turn) {
      const size_t bytes = 1 + random_size(random) / 8;
      auto* data = static_cast<unsigned char*>(heap.allocate(bytes));
      CHECK(data && heap.covers(data));
      auto* block = new Marked{data, bytes, static_cast<unsigned char>(1 + random() % 255)};
      block->write();
      if ((block = slots[random() % 8].exchange(block))) {
        block->check();
        CHECK(heap.free(block->data, kKeepRecurring));
        delete block;
      }
      if (turn % 3 == 0) heap.end_step(16), heap.trim();
      if (turn % 200 == 0) heap.release();
    }
  };
  std::thread threads[] = {std::thread(work, 1), std::thread(work, 2), std::thread(work, 3)};
  for (std::thread& thread : threads) thread.join();
  for (Marked* block : slots) CHECK(heap.free(block->data, kKeepRecurring)), delete block;
  heap.release();
  CHECK(heap.mapped_bytes() == 0);
}

void leave_other_mappings_alone() {
  const uintptr_t base = vacant_range();
  Heap heap(base, kCapacity, {});
  void* const place = reinterpret_cast<void*>(base + 3 * kSegment);
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
  CHECK(mmap(place, kSegment, PROT_READ | PROT_WRITE, kFlags, -1, 0) == place);
  const Marked other{static_cast<unsigned char*>(place), kSegment, 7};
  other.write();
  CHECK(!heap.allocate(4 * kSegment) && !heap.allocate(SIZE_MAX) && !heap.allocate(0));
  CHECK(heap.allocate(2 * kSegment) && !heap.free(place, kKeepAll));
  heap.release();
  other.check();
}

void poison() {
  Heap heap(vacant_range(), kCapacity, {false, true});
  auto* data = static_cast<unsigned char*>(heap.allocate(5000));
  CHECK(std::count(data, data + 5000, Heap::kPoison) == 5000);
  std::memset(data, 0, 5000);
  CHECK(heap.free(data, kKeepAll) && std::count(data, data + 5000, Heap::kPoison) == 5000);
}

}  // namespace

int main(int, char** arguments) {
  const std::string check = arguments[1];
  if (check == "threads") {
    share_between_threads();
  } else if (check == "model") {
    for (unsigned seed = 0; seed < 4; ++seed) {
      refuses_moves = seed == 0;
      follow_model(seed);
      move_idle_pages_with_their_contents();
    }
    keep_what_two_steps_need();
    leave_other_mappings_alone();
    poison();
  } else {
    return 2;
  }
}
