// The one file here that includes torch, so that nvcc never has to parse its headers.
#include "cuda/stream.h"

#include <c10/cuda/CUDAStream.h>

namespace dnnl_norm::gpu {

cudaStream_t current_stream(int device) {
  return c10::cuda::getCurrentCUDAStream(static_cast<c10::DeviceIndex>(device)).stream();
}

}  // namespace dnnl_norm::gpu
