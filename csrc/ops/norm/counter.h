// A layer's running statistics and num_batches_tracked, as arguments that operators update.
#pragma once

#include "ops/kernel_arguments.h"
#include "ops/overlap.h"

namespace dnnl_norm {

// Programs that want no running statistics pass one dummy tensor as both, and stock allows that.
inline void check_running_pair(const Tensor& mean, const Tensor& variance) {
  if (mean.const_data_ptr() == variance.const_data_ptr() && mean.stride(0) == variance.stride(0) &&
      mean.dtype() == variance.dtype()) {
    return;
  }
  check_disjoint(mean, "running_mean", variance, "running_var");
}

inline void check_counter(const Tensor& counter, bool cumulative, const Tensor& reference) {
  TORCH_CHECK_VALUE(counter.defined() || !cumulative,
                    "expected a counter for a cumulative average, but got None");
  if (!counter.defined()) return;
  check_device(counter, "counter", reference);
  TORCH_CHECK(counter.scalar_type() == at::kLong && counter.sym_numel() == 1,
              "expected counter to be one int64, but got ", counter.scalar_type(),
              counter.sym_sizes());
  if (!counter.is_meta()) check_storage(counter, "counter");
}

inline Counter begin_counting(const Tensor& counter, bool cumulative) {
  if (!counter.defined()) return {};
  begin_writing(counter);
  return {counter.mutable_data_ptr<int64_t>(), cumulative};
}

}  // namespace dnnl_norm
