// Launching kernels. Nothing here waits for the GPU, so a CUDA graph can capture all of it.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <climits>
#include <stdexcept>
#include <string>

#include "common/backend.h"

#define DN_DEVICE __device__ __forceinline__

namespace dnnl_norm::gpu {

inline constexpr int kWarp = 32;
inline constexpr unsigned kWholeWarp = 0xffffffffu;
inline constexpr int kThreads = 256;

// All shared memory is dynamic, which lets the emulator check its bounds.
extern __shared__ uint4 shared_storage[];

template <class T>
DN_DEVICE T* shared_memory() {
  return reinterpret_cast<T*>(shared_storage);
}

// The fewest whole warps that give `work` items a thread each, up to a full block.
inline int threads_for(int64_t work) {
  return static_cast<int>(std::min<int64_t>(round_up(work, kWarp), kThreads));
}

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
};

// The current device and stream, for the length of one call.
class Device {
 public:
  explicit Device(Context& context)
      : context_(context), stream_(static_cast<cudaStream_t>(context.stream)) {}

  template <class T>
  T* allocate(int64_t count) const {
    return context_.allocate<T>(count);
  }

  // How many such blocks of `kernel` the whole GPU holds at once.
  template <class Kernel>
  int64_t resident_blocks(Kernel kernel, int threads, size_t shared_bytes) const {
    int multiprocessors = 0, each = 0;
    check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, context_.device),
          "device query");
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, threads, shared_bytes),
          "occupancy query");
    return int64_t{multiprocessors} * std::max(each, 1);  // If none fits, the launch says why.
  }

  const void* clone(const void* data, size_t bytes) const {
    void* copy = context_.allocate_bytes(bytes);
    check(cudaMemcpyAsync(copy, data, bytes, cudaMemcpyDeviceToDevice, stream_), "copy");
    return copy;
  }

  // Grids have one axis, since the other two stop at 65,535.
  template <class... Parameters, class... Arguments>
  void launch(const char* what, void (*kernel)(Parameters...), Grid grid,
              const Arguments&... arguments) const {
    if (grid.blocks > INT_MAX) check(cudaErrorInvalidConfiguration, what);
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
    config.blockDim = dim3(grid.threads);
    config.dynamicSmemBytes = grid.shared_bytes;
    config.stream = stream_;
    check(cudaLaunchKernelEx(&config, kernel, arguments...), what);
  }

 private:
  static void check(cudaError_t status, const char* what) {
    if (status == cudaSuccess) return;
    cudaGetLastError();  // Or torch would report it again, against its own next kernel.
    std::string message = std::string("torch_dnnl_norm: CUDA could not run the ") + what + ": ";
    message += cudaGetErrorString(status);
    if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
      message += ". Rebuild with this GPU in TORCH_CUDA_ARCH_LIST";
    }
    throw std::runtime_error(message);
  }

  Context& context_;
  cudaStream_t stream_;
};

}  // namespace dnnl_norm::gpu
