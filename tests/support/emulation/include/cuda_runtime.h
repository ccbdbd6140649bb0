// The part of CUDA that csrc/cuda uses, for a host compiler. runtime.cpp runs the threads.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <tuple>

#define __host__
#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
// The standard library spells an attribute this way too, so it has to expand to nothing.
#define __noinline__

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorInvalidConfiguration,
  cudaErrorInvalidResourceHandle,
  cudaErrorInvalidDeviceFunction,
  cudaErrorNoKernelImageForDevice,
  cudaErrorMisalignedAddress,
  cudaErrorLaunchFailure,
};
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
enum cudaMemcpyKind { cudaMemcpyDeviceToDevice };
using cudaStream_t = struct Stream*;

struct dim3 {
  unsigned x;
  explicit dim3(unsigned x = 1) : x(x) {}
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, void (*thread)(void*),
                   void* closure);
cudaError_t occupancy(int* blocks, int threads);
void barrier(int line);
uint64_t shuffle_down(unsigned mask, uint64_t value, unsigned distance);
void fail(cudaError_t error);

// The host would forgive a misaligned vector, and a GPU does not.
template <class Vector>
void check_alignment(const Vector* address) {
  if (reinterpret_cast<uintptr_t>(address) % sizeof(Vector)) fail(cudaErrorMisalignedAddress);
}

}  // namespace emulation

struct uint2 {
  unsigned x, y;

  void operator=(const uint2& other) {
    emulation::check_alignment(this);
    x = other.x, y = other.y;
  }
};

struct uint4 {
  unsigned x, y, z, w;

  void operator=(const uint4& other) {
    emulation::check_alignment(this);
    x = other.x, y = other.y, z = other.z, w = other.w;
  }
};

inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }

template <class Vector>
Vector __ldg(const Vector* address) {
  emulation::check_alignment(address);
  return *address;
}

template <class Vector>
Vector __ldcs(const Vector* address) {
  return __ldg(address);
}

inline void __syncthreads(int line = __builtin_LINE()) { emulation::barrier(line); }

template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned distance) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(T));
  bits = emulation::shuffle_down(mask, bits, distance);
  memcpy(&value, &bits, sizeof(T));
  return value;
}

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a < b ? b : a; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }

// Rounds twice, as the GPU does, so that nothing comes to rely on an exact quotient.
inline float __fdividef(float a, float b) { return std::fabs(b) > 0x1p126f ? a * 0 : a * (1 / b); }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline double rsqrt(double x) { return 1 / std::sqrt(x); }

const char* cudaGetErrorString(cudaError_t error);
inline cudaError_t cudaGetLastError() { return cudaSuccess; }  // Each call returns its own error.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);

template <class Kernel>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Kernel, int threads,
                                                          size_t) {
  return emulation::occupancy(blocks, threads);
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ...) <= 4096, "too many bytes of kernel parameters");
  static_assert((std::is_trivially_copyable_v<Parameters> && ...));
  auto thread = [&] { kernel(arguments...); };
  return emulation::launch(
      *config, reinterpret_cast<const void*>(kernel),
      [](void* closure) { (*static_cast<decltype(thread)*>(closure))(); }, &thread);
}
