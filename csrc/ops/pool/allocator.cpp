#include "ops/pool/allocator.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>

#include <cstdlib>
#include <string_view>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "common/backend.h"
#include "ops/pool/heap.h"
#include "ops/pool/scope.h"

namespace dnnl_norm::pool {
namespace {

std::string_view environment(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

// Never destroyed, since tensors are freed while the process exits.
std::atomic<Heap*> the_heap{nullptr};

class Allocator final : public c10::Allocator {
 public:
  explicit Allocator(size_t smallest) : smallest_(smallest) {}

  c10::DataPtr allocate(size_t bytes) override {
    void* data = bytes < smallest_ ? from_torch(bytes) : allocate_large(bytes);
    return {data, data, &free, c10::Device(c10::kCPU)};
  }

  // oneDNN frees its scratch memory by address alone, so one deleter has to serve the heap's blocks
  // and torch's.
  c10::DeleterFnPtr raw_deleter() const override { return &free; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  void* allocate_large(size_t bytes) {
    Heap& heap = *the_heap;
    if (is_serving()) {
      bytes_since_scope_.store(0, std::memory_order_relaxed);
    } else if (!lends(heap, bytes)) {
      return from_torch(bytes);
    }
    if (void* data = heap.allocate(bytes)) {
      make_room_for(heap.mapped_bytes());
      c10::profiledCPUMemoryReporter().New(data, bytes);
      return data;
    }
    heap.release();
    return c10::GetDefaultCPUAllocator()->raw_allocate(bytes);
  }

  // Whether a tensor from outside any scope should take idle memory. A program that has allocated
  // many times the heap's size with no scope in between has moved on, and gets the memory back.
  bool lends(Heap& heap, size_t bytes) {
    constexpr size_t kHeapsOfOtherWork = 32;
    if (heap.idle_bytes() == 0) return false;
    if ((bytes_since_scope_ += bytes) / kHeapsOfOtherWork <= heap.mapped_bytes()) return true;
    heap.release();
    return false;
  }

  // Without the pool, these tensors would have reused the memory that malloc has kept from earlier
  // work. So malloc is asked to return that, each time the heap has doubled.
  void make_room_for([[maybe_unused]] size_t mapped_bytes) {
#ifdef __GLIBC__
    if (mapped_bytes < next_malloc_trim_.load(std::memory_order_relaxed)) return;
    next_malloc_trim_ = 2 * mapped_bytes;
    malloc_trim(0);
#endif
  }

  // If the system is out of memory, this returns the idle segments and tries once more.
  static void* from_torch(size_t bytes) {
    try {
      return c10::GetDefaultCPUAllocator()->raw_allocate(bytes);
    } catch (const c10::Error&) {
      if (the_heap.load()->mapped_bytes() == 0) throw;
    }
    the_heap.load()->release();
    return c10::GetDefaultCPUAllocator()->raw_allocate(bytes);
  }

  static void free(void* data) {
    if (!data) return;
    c10::profiledCPUMemoryReporter().Delete(data);
    Heap& heap = *the_heap;
    if (!heap.covers(data) ||
        !heap.free(data, is_in_scope() ? Heap::Idle::kKeepAll : Heap::Idle::kKeepRecurring)) {
      c10::free_cpu(data);
    }
  }

  const size_t smallest_;
  std::atomic<size_t> bytes_since_scope_{0}, next_malloc_trim_{16 << 20};
};

// Linux maps libraries and malloc's large blocks next to each other, near the top of the address
// space. So the heap takes a range half way between this library and zero, where nothing else goes.
Heap* new_heap(Heap::Options options) {
  const auto segments = reinterpret_cast<uintptr_t>(&the_heap) / Heap::kSegment;
  return new Heap(segments / 2 * Heap::kSegment, segments / 8 * Heap::kSegment, options);
}

void install_once() {
  const std::string_view setting = environment("DNNL_NORM_POOL");
  if (setting == "0" || c10::GetCPUAllocator() != c10::GetDefaultCPUAllocator()) return;
  const bool poison = setting == "poison";
  // malloc reuses blocks under 64 KiB well. Poisoning is for tests, whose tensors are small, so
  // then the pool takes every size.
  auto* allocator = new Allocator(poison ? 1 : 64 << 10);
  the_heap = new_heap({wants_huge_pages(), poison});
  pthread_atfork([] { the_heap.load()->before_fork(); },
                 [] { the_heap.load()->after_fork_in_parent(); },
                 [] {
                   the_heap.load()->after_fork_in_child();
                   leave_all_scopes();
                 });
  c10::SetCPUAllocator(allocator);
}

}  // namespace

Heap* install() {
  // A child that is forked during the first call would wait forever on a function-local static.
  // pthread_once starts over in such a child.
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, install_once);
  return the_heap;
}

Heap* installed_heap() { return the_heap; }

bool wants_huge_pages() {
  static const bool wanted = environment("DNNL_NORM_HUGE_PAGES") != "0";
  return wanted;
}

bool holds(const void* data) {
  const Heap* heap = the_heap;
  return heap && heap->covers(data);
}

}  // namespace dnnl_norm::pool

DN_EXPORT size_t dnnl_norm_pool_mapped_bytes() {
  const dnnl_norm::pool::Heap* heap = dnnl_norm::pool::the_heap;
  return heap ? heap->mapped_bytes() : 0;
}

DN_EXPORT bool dnnl_norm_pool_holds(const void* data) { return dnnl_norm::pool::holds(data); }
