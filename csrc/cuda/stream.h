#pragma once

#include <cuda_runtime.h>

namespace dnnl_norm::gpu {

// torch's current stream on `device`.
cudaStream_t current_stream(int device);

}  // namespace dnnl_norm::gpu
