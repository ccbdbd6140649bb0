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

// Knows only the live blocks, and works out the rest from them each time.
struct Model {
  std::map<size_t, size_t> live;         // Offset to end.
  std::map<size_t, uint64_t> last_used;  // Of each mapped segment.
  uint64_t step = 0;

  size_t allocate(size_t bytes) {
    const size_t size = (bytes + kGranule - 1) / kGranule * kGranule;
    size_t best = 0, best_room = SIZE_MAX, from = kGranule;
    const auto consider = [&](size_t to) {
      if (to - from >= size && to - from < best_room) best = from, best_room = to - from;
    };
    for (const auto& [offset, end] : live) consider(offset), from = end;
    consider(kCapacity - kGranule);
    if (best) live[best] = best + size;
    touch();
    return best;
  }

  void touch() {
    for (const auto& [offset, end] : live) {
      for (size_t at = (offset - kMargin) / kSegment; at * kSegment < end + kMargin; ++at) {
        last_used[at] = step;
      }
    }
  }

  void pass_step() {
    ++step;
    touch();
    for (auto it = last_used.begin(); it != last_used.end();) {
      it = step - it->second >= Heap::kIdleSteps ? last_used.erase(it) : std::next(it);
    }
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
    if (choice < allocating) {
      const size_t bytes = random_size(random), offset = model.allocate(bytes);
      auto* data = static_cast<unsigned char*>(heap.allocate(bytes));
      CHECK(reinterpret_cast<uintptr_t>(data) == (offset ? base + offset : 0));
      refused += !data;
      if (!data) continue;
      blocks.push_back({data, bytes, static_cast<unsigned char>(1 + random() % 255)});
      blocks.back().write();
    } else if (choice < 85 && !blocks.empty()) {
      std::swap(blocks[random() % blocks.size()], blocks.back());
      const Marked block = blocks.back();
      blocks.pop_back();
      block.check();
      CHECK(!heap.free(block.data + 1) && heap.free(block.data) && !heap.free(block.data));
      model.live.erase(reinterpret_cast<uintptr_t>(block.data) - base);
    } else if (choice < 99) {
      const size_t before = heap.mapped_bytes();
      for (int count = random() % 12; count > 0; --count) heap.end_step(), model.pass_step();
      shrunk += heap.mapped_bytes() < before;
    } else {
      heap.release();
      model.last_used.clear();
      model.touch();
    }
    CHECK(heap.mapped_bytes() == model.last_used.size() * kSegment);
    const size_t segment = random() % kSegments;
    CHECK(is_mapped(base + segment * kSegment) == (model.last_used.count(segment) == 1));
  }
  CHECK(refused > 0 && shrunk > 0);
  for (const Marked& block : blocks) block.check(), CHECK(heap.free(block.data));
  heap.release();
  CHECK(heap.mapped_bytes() == 0 && heap.allocate(kCapacity - 2 * kGranule));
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
        CHECK(heap.free(block->data));
        delete block;
      }
      if (turn % 3 == 0) heap.end_step();
      if (turn % 200 == 0) heap.release();
    }
  };
  std::thread threads[] = {std::thread(work, 1), std::thread(work, 2), std::thread(work, 3)};
  for (std::thread& thread : threads) thread.join();
  for (Marked* block : slots) CHECK(heap.free(block->data)), delete block;
  heap.release();
  CHECK(heap.mapped_bytes() == 0);
}

void leave_other_mappings_alone() {
  const uintptr_t base = vacant_range();
  Heap heap(base, kCapacity, {});
  void* const place = reinterpret_cast<void*>(base + 3 * kSegment);
  CHECK(mmap(place, kSegment, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == place);
  const Marked other{static_cast<unsigned char*>(place), kSegment, 7};
  other.write();
  CHECK(!heap.allocate(4 * kSegment) && !heap.allocate(SIZE_MAX) && !heap.allocate(0));
  CHECK(heap.allocate(2 * kSegment) && !heap.free(place));
  heap.release();
  other.check();
}

void poison() {
  Heap heap(vacant_range(), kCapacity, {false, true});
  auto* data = static_cast<unsigned char*>(heap.allocate(5000));
  CHECK(std::count(data, data + 5000, Heap::kPoison) == 5000);
  std::memset(data, 0, 5000);
  CHECK(heap.free(data) && std::count(data, data + 5000, Heap::kPoison) == 5000);
}

}  // namespace

int main(int, char** arguments) {
  const std::string check = arguments[1];
  if (check == "threads") {
    share_between_threads();
  } else if (check == "model") {
    for (unsigned seed = 0; seed < 4; ++seed) follow_model(seed);
    leave_other_mappings_alone();
    poison();
  } else {
    return 2;
  }
}
