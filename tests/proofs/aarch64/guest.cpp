// Runs under qemu, linked to the aarch64 kernel library, and serves the calls that host.cpp sends.
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "protocol.h"

struct GuestContext final : dnnl_norm::Context {
  std::vector<void*> scratch;

  ~GuestContext() {
    for (void* block : scratch) std::free(block);
  }

  void* allocate_bytes(size_t bytes) override {
    return scratch.emplace_back(std::aligned_alloc(64, dnnl_norm::round_up(bytes + 1, 64)));
  }

  void run_tasks(int count, Task task, const void* closure) override {
    std::vector<std::thread> workers;
    for (int index = 0; index < count; ++index) workers.emplace_back(task, closure, index);
    for (std::thread& worker : workers) worker.join();
  }
};

int main(int, char** arguments) {
  map_arena(std::atoi(arguments[1]));
  using Entry = void (*)(dnnl_norm::Context&, const void*);
  Entry entries[sizeof(dnnl_norm::Backend) / sizeof(Entry)];
  memcpy(entries, dnnl_norm_backend(), sizeof entries);
  for (Request request; receive_message(STDIN_FILENO, request);) {
    GuestContext context;
    context.threads = request.threads;
    Reply reply{};
    try {
      entries[request.entry](context, request.arguments);
    } catch (const std::exception& error) {
      std::snprintf(reply.error, sizeof reply.error, "%s", error.what());
    }
    send_message(STDOUT_FILENO, reply);
  }
}
