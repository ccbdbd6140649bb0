// Connects an operator to the kernel library of its tensors' device.
#pragma once

#include <ATen/core/TensorBase.h>
#include <c10/core/Allocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/SmallVector.h>

#include "common/backend.h"

namespace dnnl_norm {

class DeviceContext final : public Context {
 public:
  // Makes `where` the current device, and raises if no kernels are loaded for it.
  explicit DeviceContext(c10::Device where);

  const Backend& backend() const { return *backend_; }

  void* allocate_bytes(size_t bytes) override;
  void run_tasks(int count, Task task, const void* closure) override;

 private:
  c10::OptionalDeviceGuard guard_;
  const Backend* backend_;
  c10::Device where_;
  c10::SmallVector<c10::DataPtr, 6> host_scratch_;
  c10::SmallVector<at::TensorBase, 3> device_scratch_;
};

}  // namespace dnnl_norm
