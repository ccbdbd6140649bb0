// Runs a kernel on the host, one block at a time, with a fiber for each CUDA thread.
//
// Blocks, warps and lanes go in a new random order each time, and a warp runs all the way to its
// next barrier before another starts. So a kernel that lacks a barrier reads stale shared memory.
#include <cuda_runtime.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <climits>
#include <mutex>
#include <numeric>
#include <random>
#include <vector>

#include "common/backend.h"

// The kernels' own dnnl_norm_backend, which the build renames.
DN_EXPORT const dnnl_norm::Backend* dnnl_norm_cuda_backend();

// Present only under AddressSanitizer. This file is not instrumented, since it switches stacks.
extern "C" __attribute__((weak, visibility("default"))) void __asan_poison_memory_region(
    const volatile void*, size_t);
extern "C" __attribute__((weak, visibility("default"))) void __asan_unpoison_memory_region(
    const volatile void*, size_t);

dim3 threadIdx, blockIdx, blockDim, gridDim;

struct Stream {};

namespace {

constexpr unsigned kWarp = 32, kMostThreads = 1024;
constexpr size_t kMostSharedBytes = 48 << 10, kStackBytes = 64 << 10;

// Mirrors Gpu in __init__.py.
struct Gpu {
  int multiprocessors, threads_per_block, outermost_blocks, resident_threads, has_code;
} gpu;

void (*observer)(unsigned blocks, unsigned threads, const void* kernel);
Stream the_stream;
std::mutex launching;
std::minstd_rand order;
cudaError_t status;

}  // namespace

namespace dnnl_norm::gpu {

// Twice the limit, so that the sanitizer sees an overrun of even the largest request.
alignas(16) uint4 shared_storage[2 * kMostSharedBytes / sizeof(uint4)];

}  // namespace dnnl_norm::gpu

namespace emulation {
namespace {

using Registers = void* [5];

// Why a thread stopped: one of these, or the line of a barrier.
constexpr int kFinished = -1, kShuffling = -2;

struct Fiber {
  Registers registers;
  int stop;
  bool created;
};

Fiber fibers[kMostThreads];
Registers scheduler;
void (*thread_body)(void*);
void* thread_closure;
// Lanes may write the next shuffle's values while others still read the last one's.
uint64_t shuffled[2][kWarp];
unsigned shuffle_round;

// Unlike swapcontext, these builtins make no system call. The compiler must not see through them.
[[gnu::noipa]] void jump(Registers to) { __builtin_longjmp(to, 1); }
[[gnu::noipa]] void enter(const ucontext_t& context) { setcontext(&context); }

[[gnu::noipa]] void switch_fiber(Registers from, Registers to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void suspend(int stop) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.stop = stop;
  switch_fiber(fiber.registers, scheduler);
}

void fiber_main() {
  while (true) {
    thread_body(thread_closure);
    suspend(kFinished);
  }
}

[[gnu::noipa]] void create_fiber(unsigned thread) {
  static char* const stacks =
      static_cast<char*>(mmap(nullptr, kMostThreads * kStackBytes, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  char* stack = stacks + thread * kStackBytes;
  if (__asan_unpoison_memory_region) __asan_unpoison_memory_region(stack, kStackBytes);
  static ucontext_t context;
  getcontext(&context);
  // Staggered, or the tops of all the stacks would compete for a few cache sets.
  context.uc_stack = {stack, 0, kStackBytes - thread % 64 * 320};
  makecontext(&context, fiber_main, 0);
  fibers[thread].created = true;
  if (!__builtin_setjmp(scheduler)) enter(context);
}

// Runs a warp to a barrier or to its end, and returns which.
int run_warp(unsigned warp) {
  Fiber* lanes = fibers + warp * kWarp;
  do {
    const unsigned first = order(), step = order() | 1;
    for (unsigned i = 0; i < kWarp; ++i) {
      threadIdx.x = warp * kWarp + (first + i * step) % kWarp;
      Fiber& fiber = fibers[threadIdx.x];
      fiber.created ? switch_fiber(scheduler, fiber.registers) : create_fiber(threadIdx.x);
    }
    ++shuffle_round;
    for (unsigned lane = 1; lane < kWarp; ++lane) {
      if (lanes[lane].stop != lanes[0].stop) fail(cudaErrorLaunchFailure);
    }
  } while (status == cudaSuccess && lanes[0].stop == kShuffling);
  return lanes[0].stop;
}

void run_block(size_t shared_bytes) {
  memset(static_cast<void*>(dnnl_norm::gpu::shared_storage), 0xff, shared_bytes);  // NaNs.
  unsigned warps[kMostThreads / kWarp];
  const unsigned count = blockDim.x / kWarp;
  std::iota(warps, warps + count, 0);
  int stop;
  do {
    std::shuffle(warps, warps + count, order);
    stop = run_warp(warps[0]);
    for (unsigned i = 1; i < count; ++i) {
      if (run_warp(warps[i]) != stop) fail(cudaErrorLaunchFailure);
    }
  } while (status == cudaSuccess && stop != kFinished);
}

std::vector<unsigned> blocks_to_run() {
  const unsigned ends = gpu.outermost_blocks;
  std::vector<unsigned> blocks(ends ? std::min(gridDim.x, 2 * ends) : gridDim.x);
  std::iota(blocks.begin(), blocks.end(), 0);
  for (unsigned i = ends; i < blocks.size(); ++i) blocks[i] += gridDim.x - blocks.size();
  std::shuffle(blocks.begin(), blocks.end(), order);
  return blocks;
}

void fence_shared_memory(size_t bytes) {
  if (!__asan_poison_memory_region) return;
  auto* storage = reinterpret_cast<char*>(dnnl_norm::gpu::shared_storage);
  __asan_poison_memory_region(storage, 2 * kMostSharedBytes);
  __asan_unpoison_memory_region(storage, bytes);
}

// The operators take these tensors for the CPU's, and so lend no stream.
template <auto kEntry, class Arguments>
void on_the_stream(dnnl_norm::Context& context, const Arguments& arguments) {
  context.stream = &the_stream;
  (dnnl_norm_cuda_backend()->*kEntry)(context, arguments);
}

}  // namespace

void fail(cudaError_t error) {
  if (status == cudaSuccess) status = error;
}

void barrier(int line) { suspend(line); }

uint64_t shuffle_down(unsigned mask, uint64_t value, unsigned distance) {
  if (mask != UINT_MAX) fail(cudaErrorInvalidValue);  // Only whole warps are emulated.
  const unsigned lane = threadIdx.x % kWarp;
  uint64_t* values = shuffled[shuffle_round % 2];
  values[lane] = value;
  suspend(kShuffling);
  return lane + distance < kWarp ? values[lane + distance] : value;
}

cudaError_t occupancy(int* blocks, int threads) {
  *blocks = gpu.resident_threads / threads;
  return gpu.has_code ? cudaSuccess : cudaErrorNoKernelImageForDevice;
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, void (*thread)(void*),
                   void* closure) {
  const std::lock_guard lock(launching);
  const unsigned blocks = config.gridDim.x, threads = config.blockDim.x;
  if (!gpu.has_code) return cudaErrorNoKernelImageForDevice;
  if (config.stream != &the_stream) return cudaErrorInvalidResourceHandle;
  if (config.dynamicSmemBytes > kMostSharedBytes) return cudaErrorInvalidValue;
  if (blocks == 0 || blocks > INT_MAX || threads == 0 || threads % kWarp != 0 ||
      threads > std::min<unsigned>(gpu.threads_per_block, kMostThreads)) {
    return cudaErrorInvalidConfiguration;
  }
  if (observer) observer(blocks, threads, kernel);
  gridDim = config.gridDim, blockDim = config.blockDim;
  thread_body = thread, thread_closure = closure;
  status = cudaSuccess;
  fence_shared_memory(config.dynamicSmemBytes);
  for (const unsigned block : blocks_to_run()) {
    blockIdx.x = block;
    run_block(config.dynamicSmemBytes);
    if (status == cudaSuccess) continue;
    for (Fiber& fiber : fibers) fiber.created = false;  // They may be stuck in the kernel.
    break;
  }
  return status;
}

}  // namespace emulation

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorInvalidConfiguration:
      return "invalid configuration argument";
    case cudaErrorInvalidResourceHandle:
      return "not the current stream";
    case cudaErrorNoKernelImageForDevice:
      return "no kernel image is available for execution on the device";
    case cudaErrorMisalignedAddress:
      return "misaligned address";
    case cudaErrorLaunchFailure:
      return "threads diverged at a barrier or a shuffle";
    default:
      return "invalid argument";
  }
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = gpu.multiprocessors;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  if (stream != &the_stream) return cudaErrorInvalidResourceHandle;
  memcpy(to, from, bytes);
  return cudaSuccess;
}

DN_EXPORT const dnnl_norm::Backend* dnnl_norm_backend() {
  using dnnl_norm::Backend, emulation::on_the_stream;
  static const Backend kBackend{on_the_stream<&Backend::norm_forward>,
                                on_the_stream<&Backend::norm_backward>,
                                on_the_stream<&Backend::merge>, on_the_stream<&Backend::lrn>,
                                dnnl_norm_cuda_backend()->needs_aligned_samples};
  static_assert(sizeof(Backend) == 5 * sizeof(void*), "an entry is missing here");
  return &kBackend;
}

DN_EXPORT void dnnl_norm_emulate(const int* fields, unsigned seed, decltype(observer) on_launch) {
  const std::lock_guard lock(launching);
  memcpy(&gpu, fields, sizeof(gpu));
  order.seed(seed);
  observer = on_launch;
}
