#include "ops/context.h"

#include <ATen/Parallel.h>

#include <atomic>

namespace dnnl_norm {
namespace {

std::atomic<const Backend*> cpu_backend{nullptr}, cuda_backend{nullptr};

}  // namespace

DeviceContext::DeviceContext(c10::Device where)
    : backend_(where.is_cuda() ? cuda_backend.load() : cpu_backend.load()) {
  TORCH_CHECK_NOT_IMPLEMENTED(backend_ && (where.is_cpu() || where.is_cuda()),
                              "torch_dnnl_norm was built without kernels for device ", where);
  if (where.is_cuda()) {
    guard_.reset_device(where);
    device = where.index();
  } else if (!at::in_parallel_region()) {
    threads = at::get_num_threads();
  }
  allocator_ = c10::GetAllocator(where.type());
}

void* DeviceContext::allocate_bytes(size_t bytes) {
  return scratch_.emplace_back(allocator_->allocate(bytes)).get();
}

void DeviceContext::run_tasks(int count, Task task, const void* closure) {
  at::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) task(closure, static_cast<int>(index));
  });
}

}  // namespace dnnl_norm

// Python calls this on import, with what a kernel library's dnnl_norm_backend() returned.
DN_EXPORT void dnnl_norm_set_backend(int is_cuda, const dnnl_norm::Backend* backend) {
  (is_cuda ? dnnl_norm::cuda_backend : dnnl_norm::cpu_backend) = backend;
}
