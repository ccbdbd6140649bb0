#include "ops/pool/allocator.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>

#include <cstdlib>
#include <string_view>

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

  // oneDNN frees its scratch by address alone, so one deleter serves both kinds of block.
  c10::DeleterFnPtr raw_deleter() const override { return &free; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  void* allocate_large(size_t bytes) {
    Heap& heap = *the_heap;
    if (!is_serving()) {
      // A program that has moved on to other work takes no more steps, so that work counts as some.
      if ((bytes_elsewhere_ += bytes) > heap.mapped_bytes()) {
        bytes_elsewhere_ = 0;
        heap.end_step();
      }
      return from_torch(bytes);
    }
    bytes_elsewhere_.store(0, std::memory_order_relaxed);
    if (void* data = heap.allocate(bytes)) {
      c10::profiledCPUMemoryReporter().New(data, bytes);
      return data;
    }
    heap.release();
    return c10::GetDefaultCPUAllocator()->raw_allocate(bytes);
  }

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
    if (!heap.covers(data) || !heap.free(data)) c10::free_cpu(data);
  }

  const size_t smallest_;
  std::atomic<size_t> bytes_elsewhere_{0};
};

// Systems map libraries and malloc's blocks next to each other, so half way down to zero is vacant.
Heap* new_heap(Heap::Options options) {
  const auto segments = reinterpret_cast<uintptr_t>(&the_heap) / Heap::kSegment;
  return new Heap(segments / 2 * Heap::kSegment, segments / 8 * Heap::kSegment, options);
}

void install_once() {
  const std::string_view setting = environment("DNNL_NORM_POOL");
  if (setting == "0" || c10::GetCPUAllocator() != c10::GetDefaultCPUAllocator()) return;
  const bool poison = setting == "poison";
  // malloc reuses smaller blocks well. Tests use small tensors, so poisoning takes every size.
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

bool install() {
  // Unlike a static's guard, this starts over in a child that was forked in the middle of it.
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, install_once);
  return the_heap != nullptr;
}

void end_step() { the_heap.load()->end_step(); }

bool wants_huge_pages() {
  static const bool wanted = environment("DNNL_NORM_HUGE_PAGES") != "0";
  return wanted;
}

bool holds(const void* data) {
  const Heap* heap = the_heap;
  return heap && heap->covers(data);
}

}  // namespace dnnl_norm::pool

DN_EXPORT void dnnl_norm_pool_release() {
  if (dnnl_norm::pool::Heap* heap = dnnl_norm::pool::the_heap) heap->release();
}

DN_EXPORT size_t dnnl_norm_pool_mapped_bytes() {
  const dnnl_norm::pool::Heap* heap = dnnl_norm::pool::the_heap;
  return heap ? heap->mapped_bytes() : 0;
}

DN_EXPORT bool dnnl_norm_pool_holds(const void* data) { return dnnl_norm::pool::holds(data); }
