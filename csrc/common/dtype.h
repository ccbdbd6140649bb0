// Element types and their scalar conversions, for host and device.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <type_traits>

#ifdef __CUDACC__
#define DN_INLINE __host__ __device__ __forceinline__
#else
#define DN_INLINE inline __attribute__((always_inline))
#endif

namespace dnnl_norm {

enum class DType : int { kFloat32, kFloat64, kBFloat16, kFloat16, kInt8 };

struct BFloat16 {
  uint16_t bits;
};

struct Float16 {
  uint16_t bits;
};

// The type that arithmetic on elements of type T runs in.
template <class T>
using Compute = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class To, class From>
DN_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

DN_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
DN_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

DN_INLINE float widen(float x) { return x; }
DN_INLINE double widen(double x) { return x; }
DN_INLINE float widen(int8_t x) { return x; }
DN_INLINE float widen(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }

DN_INLINE float widen(Float16 x) {
  const uint32_t magnitude = x.bits & 0x7fffu;
  const uint32_t subnormal = bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
  const uint32_t rebiased = (magnitude << 13) + (magnitude >= 0x7c00u ? 224u << 23 : 112u << 23);
  return bit_cast<float>((magnitude < 0x400u ? subnormal : rebiased) | (x.bits & 0x8000u) << 16);
}

// Rounds to nearest, ties to even. int8 saturates, and takes NaN to 0.
template <class T>
DN_INLINE T narrow(Compute<T> x) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const uint32_t bits = bit_cast<uint32_t>(x);
    return {static_cast<uint16_t>(x != x ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16)};
  } else if constexpr (std::is_same_v<T, Float16>) {
    const uint32_t bits = bit_cast<uint32_t>(x), magnitude = bits & 0x7fffffffu;
    // Floats near 0.5 are spaced as subnormal halves are, so the addition does the rounding.
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) & 0x7ffu;
    const uint32_t normal = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1)) >> 13;
    const uint32_t finite = magnitude < (113u << 23) ? subnormal : normal;
    const uint32_t beyond = x != x ? 0x7e00u : 0x7c00u;
    return {static_cast<uint16_t>((magnitude < (143u << 23) ? finite : beyond) |
                                  (bits >> 16 & 0x8000u))};
  } else if constexpr (std::is_same_v<T, int8_t>) {
    const float clamped = x != x ? 0.f : x < -128.f ? -128.f : x > 127.f ? 127.f : x;
    return static_cast<int8_t>(bit_cast<int32_t>(clamped + 0x1.8p23f) - 0x4b400000);
  } else {
    return x;
  }
}

// Calls visit(T{}) with the element type that a floating-point `dtype` names.
template <class Visit>
void visit_float_type(DType dtype, Visit&& visit) {
  switch (dtype) {
    case DType::kFloat32:
      return visit(float{});
    case DType::kFloat64:
      return visit(double{});
    case DType::kBFloat16:
      return visit(BFloat16{});
    case DType::kFloat16:
      return visit(Float16{});
    default:
      throw std::invalid_argument("expected a floating-point element type");
  }
}

}  // namespace dnnl_norm
