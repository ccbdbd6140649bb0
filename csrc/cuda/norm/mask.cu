// Spreads a mask to a bit for each element.
#include "common/mask.h"
#include "cuda/phases.cuh"

namespace dnnl_norm::gpu {
namespace {

__global__ void __launch_bounds__(kThreads)
    spread_kernel(const uint8_t* mask, const Shape shape, uint64_t* words) {
  const int64_t word = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (word * 64 >= shape.numel()) return;
  MaskReader reader(mask, shape, word * 64);
  uint64_t bits = 0;
#pragma unroll 1
  for (int byte = 0; byte < 8; ++byte) bits |= uint64_t{reader.next_byte()} << 8 * byte;
  words[word] = bits;
}

}  // namespace

const uint8_t* spread_mask(const Device& device, const NormProblem& problem) {
  if (!problem.mask) return nullptr;
  const int64_t count = ceil_div(problem.shape.numel(), 64);
  uint64_t* const words = device.allocate<uint64_t>(count);
  device.launch("norm's mask", spread_kernel, {ceil_div(count, kThreads), kThreads}, problem.mask,
                problem.shape, words);
  return reinterpret_cast<const uint8_t*>(words);
}

}  // namespace dnnl_norm::gpu
