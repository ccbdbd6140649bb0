// The baseline of x86-64. portable.h describes the operations.
#pragma once

#include <cpuid.h>

// GCC 12 warns about the operands that its own AVX-512 intrinsics leave undefined.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "cpu/simd/portable.h"

namespace dnnl_norm::cpu {

struct Sse2 : Portable {
  using Floats = Vector<float, 4>;
  using Doubles = Vector<double, 2>;

  template <class Bits>
  static DN_INLINE void write_streaming(void* to, Bits bits) {
    if constexpr (sizeof(Bits) == 16) {
      _mm_stream_si128(static_cast<__m128i*>(to), bit_cast<__m128i>(bits));
    } else {
      write(to, bits);
    }
  }

  static DN_INLINE void finish_streaming() { _mm_sfence(); }

  // Streaming stores through several streams help Zen 3 and 4, but cost Zen 5 up to a quarter.
  static bool prefers_one_store_stream() {
    static const bool is_zen5 = [] {
      constexpr unsigned kZen5Family = 0x1a;
      unsigned version = 0, unused;
      __get_cpuid(1, &version, &unused, &unused, &unused);
      const unsigned family = (version >> 8 & 0xf) + (version >> 20 & 0xff);
      return __builtin_cpu_is("amd") && family == kZen5Family;
    }();
    return is_zen5;
  }

  template <class Mask>
  static DN_INLINE unsigned to_bits(Mask mask) {
    return sizeof(mask[0]) == 4 ? _mm_movemask_ps(bit_cast<__m128>(mask))
                                : _mm_movemask_pd(bit_cast<__m128d>(mask));
  }

  static DN_INLINE Floats min(Floats a, Floats b) { return _mm_min_ps(a, b); }
  static DN_INLINE Doubles min(Doubles a, Doubles b) { return _mm_min_pd(a, b); }
  static DN_INLINE Floats max(Floats a, Floats b) { return _mm_max_ps(a, b); }
  static DN_INLINE Doubles max(Doubles a, Doubles b) { return _mm_max_pd(a, b); }
  static DN_INLINE Floats rough_rsqrt(Floats x) { return _mm_rsqrt_ps(x); }
};

}  // namespace dnnl_norm::cpu
