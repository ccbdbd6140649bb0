// CUDA's bfloat16 conversions, by way of the portable ones.
#pragma once

#include "common/dtype.h"

using __nv_bfloat16 = dnnl_norm::BFloat16;

struct alignas(4) __nv_bfloat162 {
  __nv_bfloat16 x, y;
};

inline uint16_t __bfloat16_as_ushort(__nv_bfloat16 x) { return x.bits; }
inline __nv_bfloat16 __float2bfloat16_rn(float x) { return dnnl_norm::narrow<__nv_bfloat16>(x); }

inline __nv_bfloat162 __floats2bfloat162_rn(float x, float y) {
  return {__float2bfloat16_rn(x), __float2bfloat16_rn(y)};
}
