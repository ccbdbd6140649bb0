// A kernel library that forwards each call to guest.cpp, and has torch allocate where it can see.
#include <c10/core/CPUAllocator.h>

#include <map>
#include <mutex>

#include "protocol.h"

namespace {

using namespace dnnl_norm;

int to_guest, from_guest;
std::mutex one_call;

// Blocks have sizes that are powers of two, and are reused only at that size.
struct Arena final : c10::Allocator {
  char *next, *end;
  std::mutex mutex;
  std::map<void*, size_t> used;
  std::multimap<size_t, void*> spare;

  static Arena& get() {
    static Arena& arena = *new Arena;  // Tensors may outlive the static destructors.
    return arena;
  }

  static void release(void* block) {
    const std::lock_guard lock(get().mutex);
    get().spare.emplace(get().used.extract(block).mapped(), block);
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, c10::Device(c10::kCPU)};
    size_t size = 64;
    while (size < bytes) size *= 2;
    const std::lock_guard lock(mutex);
    void* block = next;
    if (auto found = spare.extract(size)) {
      block = found.mapped();
    } else if ((next += size) > end) {
      throw std::bad_alloc();
    }
    used[block] = size;
    return {block, block, release, c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

template <size_t kOffset, class Arguments>
void forward(Context& context, const Arguments& arguments) {
  const std::lock_guard lock(one_call);
  Request request{kOffset / sizeof(void*), context.threads};
  static_assert(sizeof arguments <= sizeof request.arguments);
  memcpy(request.arguments, &arguments, sizeof arguments);
  Reply reply;
  if (!send_message(to_guest, request) || !receive_message(from_guest, reply)) {
    throw std::runtime_error("the aarch64 process has died");
  }
  if (*reply.error) throw std::runtime_error(reply.error);
}

}  // namespace

DN_EXPORT void connect_guest(int memory, int requests, int replies) {
  to_guest = requests;
  from_guest = replies;
  if (ftruncate(memory, kArenaBytes)) throw std::bad_alloc();
  Arena::get().next = map_arena(memory);
  Arena::get().end = Arena::get().next + kArenaBytes;
  c10::SetCPUAllocator(&Arena::get(), /*priority=*/1);
}

const dnnl_norm::Backend* dnnl_norm_backend() {
  static constexpr Backend kBackend{
      forward<offsetof(Backend, norm_forward)>, forward<offsetof(Backend, norm_backward)>,
      forward<offsetof(Backend, merge)>, forward<offsetof(Backend, lrn)>};
  return &kBackend;
}
