// CUDA's float16 conversions, by way of the portable ones.
#pragma once

#include "common/dtype.h"

using __half = dnnl_norm::Float16;

struct alignas(4) __half2 {
  __half x, y;
};

inline __half __ushort_as_half(uint16_t bits) { return {bits}; }
inline uint16_t __half_as_ushort(__half x) { return x.bits; }
inline float __half2float(__half x) { return dnnl_norm::widen(x); }
inline __half __float2half_rn(float x) { return dnnl_norm::narrow<__half>(x); }
inline __half2 __floats2half2_rn(float x, float y) {
  return {__float2half_rn(x), __float2half_rn(y)};
}
