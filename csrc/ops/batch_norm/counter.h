// A layer's num_batches_tracked, as an argument of the operators that advance it.
#pragma once

#include "ops/kernel_arguments.h"

namespace dnnl_norm {

inline void check_counter(const Tensor& counter, bool cumulative, const Tensor& reference) {
  TORCH_CHECK_VALUE(counter.defined() || !cumulative,
                    "expected a counter for a cumulative average, but got None");
  if (!counter.defined()) return;
  check_device(counter, "counter", reference);
  TORCH_CHECK(counter.scalar_type() == at::kLong && counter.numel() == 1,
              "expected counter to be one int64, but got ", counter.scalar_type(), counter.sizes());
  check_storage(counter, "counter");
}

inline Counter begin_counting(const Tensor& counter, bool cumulative) {
  if (!counter.defined()) return {};
  begin_writing(counter);
  return {counter.mutable_data_ptr<int64_t>(), cumulative};
}

}  // namespace dnnl_norm
