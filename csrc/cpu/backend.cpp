// A CPU library's table.
#include "cpu/kernels.h"

const dnnl_norm::Backend* dnnl_norm_backend() {
  using namespace dnnl_norm::cpu;
  static constexpr dnnl_norm::Backend kBackend{norm_forward, norm_backward, merge, lrn};
  return &kBackend;
}
