// The boundary between the operators and a kernel library. Kernels see no tensors, and report a
// failure by throwing a std::exception.
#pragma once

#include <cstddef>

#include "common/lrn.h"
#include "common/merge.h"
#include "common/norm.h"

#define DN_EXPORT extern "C" __attribute__((visibility("default")))

namespace dnnl_norm {

// What the operators lend to the kernels for the length of one call.
class Context {
 public:
  using Task = void (*)(const void* closure, int index);

  int device = 0;          // The CUDA device's index. It is already the current device.
  int threads = 1;         // How many CPU tasks can run at once.
  void* stream = nullptr;  // The CUDA device's current cudaStream_t.

  // Uninitialized memory on the tensors' device, aligned to 64 bytes.
  virtual void* allocate_bytes(size_t bytes) = 0;

  // Runs task(closure, 0), ..., task(closure, count - 1) on torch's CPU threads, and waits.
  virtual void run_tasks(int count, Task task, const void* closure) = 0;

  template <class T>
  T* allocate(int64_t count) {
    return static_cast<T*>(allocate_bytes(static_cast<size_t>(count) * sizeof(T)));
  }

 protected:
  ~Context() = default;
};

struct Backend {
  void (*norm_forward)(Context&, const NormForward&);
  void (*norm_backward)(Context&, const NormBackward&);
  void (*merge)(Context&, const Merge&);
  void (*lrn)(Context&, const Lrn&);
  // Whether each of several channels-last samples must have a multiple of kSampleAlignment
  // elements.
  bool needs_aligned_samples = false;
};

}  // namespace dnnl_norm

// The one symbol that each kernel library exports.
DN_EXPORT const dnnl_norm::Backend* dnnl_norm_backend();
