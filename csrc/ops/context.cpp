#include "ops/context.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <torch/csrc/stable/c/shim.h>

#include <atomic>
#include <exception>

#include "ops/torch_private.h"

namespace dnnl_norm {
namespace {

std::atomic<const Backend*> cpu_backend{nullptr}, cuda_backend{nullptr};

struct Tasks {
  Context::Task task;
  const void* closure;
  std::atomic<bool> failed{false};
  std::exception_ptr error{};  // The first one. torch's C interface would lose its type and text.

  static void run(int64_t begin, int64_t end, void* self) {
    Tasks& tasks = *static_cast<Tasks*>(self);
    try {
      for (int index = begin; index < end; ++index) tasks.task(tasks.closure, index);
    } catch (...) {
      if (!tasks.failed.exchange(true)) tasks.error = std::current_exception();
    }
  }
};

}  // namespace

DeviceContext::DeviceContext(c10::Device where)
    : backend_(where.is_cuda() ? cuda_backend.load() : cpu_backend.load()), where_(where) {
  TORCH_CHECK_NOT_IMPLEMENTED(backend_ && (where.is_cpu() || where.is_cuda()),
                              "torch_dnnl_norm was built without kernels for device ", where);
  if (where.is_cuda()) {
    guard_.reset_device(where);
    device = where.index();
    // Through c10, so that this library does not link against torch's CUDA libraries.
    stream = torch_private::current_cuda_stream(where);
  } else if (!at::in_parallel_region()) {
    threads = at::get_num_threads();
  }
}

void* DeviceContext::allocate_bytes(size_t bytes) {
  if (where_.is_cpu()) {
    return host_scratch_.emplace_back(c10::GetCPUAllocator()->allocate(bytes)).get();
  }
  // c10::GetAllocator would still name the caching allocator after another was plugged in.
  const auto options = at::TensorOptions(at::kByte).device(where_);
  return device_scratch_.emplace_back(at::empty({static_cast<int64_t>(bytes)}, options))
      .mutable_data_ptr();
}

void DeviceContext::run_tasks(int count, Task task, const void* closure) {
  // at::parallel_for is a template, which is serial unless we link an OpenMP runtime of our own.
  // This is the same loop, compiled into torch.
  Tasks tasks{task, closure};
  const auto status = torch_parallel_for(0, count, 1, Tasks::run, &tasks);
  if (tasks.error) std::rethrow_exception(tasks.error);
  TORCH_CHECK(status == AOTI_TORCH_SUCCESS, "torch failed to run its CPU threads");
}

}  // namespace dnnl_norm

// Python calls this on import, with what a kernel library's dnnl_norm_backend() returned.
DN_EXPORT void dnnl_norm_set_backend(int is_cuda, const dnnl_norm::Backend* backend) {
  (is_cuda ? dnnl_norm::cuda_backend : dnnl_norm::cpu_backend) = backend;
}
