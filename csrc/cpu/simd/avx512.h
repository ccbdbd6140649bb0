// AVX-512 F, BW, VL and DQ. portable.h describes the operations.
#pragma once

#include "cpu/simd/avx2.h"

namespace dnnl_norm::cpu {

struct Avx512 : Avx2 {
  static constexpr int kVectorBytes = 64;
  static constexpr bool kHasPairs = false;
  static constexpr bool kScalesByPowersOfTwo = true;
  static constexpr int kRoughBits = 14;

  using Floats = Vector<float, 16>;
  using Doubles = Vector<double, 8>;

  template <class Bits>
  static DN_INLINE Bits read_some(const void* from, int count) {
    const unsigned bytes = count * sizeof(Bits{}[0]);
    if constexpr (sizeof(Bits) == 64) {
      return bit_cast<Bits>(_mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, from));
    } else if constexpr (sizeof(Bits) == 32) {
      return bit_cast<Bits>(_mm256_maskz_loadu_epi8((1u << bytes) - 1, from));
    } else {
      return bit_cast<Bits>(_mm_maskz_loadu_epi8((1u << bytes) - 1, from));
    }
  }

  template <class Bits>
  static DN_INLINE void write_some(void* to, Bits bits, int count) {
    [[maybe_unused]] const unsigned bytes = count * sizeof(bits[0]);
    if constexpr (sizeof(Bits) == 64) {
      _mm512_mask_storeu_epi8(to, (uint64_t{1} << bytes) - 1, bit_cast<__m512i>(bits));
    } else if constexpr (sizeof(Bits) == 32) {
      _mm256_mask_storeu_epi8(to, (1u << bytes) - 1, bit_cast<__m256i>(bits));
    } else {
      Portable::write_some(to, bits, count);
    }
  }

  template <class Bits>
  static DN_INLINE void write_streaming(void* to, Bits bits) {
    if constexpr (sizeof(Bits) == 64) {
      _mm512_stream_si512(static_cast<__m512i*>(to), bit_cast<__m512i>(bits));
    } else {
      Avx2::write_streaming(to, bits);
    }
  }

  template <class T, int N>
  static DN_INLINE Vector<Compute<T>, N> unpack(Packed<T, N> bits) {
    if constexpr (sizeof(T) == 2 && N == 16) {
      const auto raw = bit_cast<__m256i>(bits);
      if (std::is_same_v<T, Float16>) return _mm512_cvtph_ps(raw);
      const Vector<uint32_t, 16> sources{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
      return bit_cast<Floats>(_mm512_maskz_permutexvar_epi16(
          0xaaaaaaaa, bit_cast<__m512i>(sources << 16), _mm512_castsi256_si512(raw)));
    } else {
      return Avx2::unpack<T, N>(bits);
    }
  }

  template <class T, int N>
  static DN_INLINE Packed<T, N> pack(Vector<Compute<T>, N> values) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      const auto raw = bit_cast<__m512i>(values);
      const auto down = _mm512_add_epi32(raw, _mm512_set1_epi32(0x7fff));
      const auto odd = _mm512_test_epi32_mask(raw, _mm512_set1_epi32(0x10000));
      const auto rounded = _mm512_mask_add_epi32(down, odd, raw, _mm512_set1_epi32(0x8000));
      const Vector<uint16_t, 32> sources{1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
      return bit_cast<Packed<T, N>>(
          _mm512_castsi512_si256(_mm512_permutexvar_epi16(bit_cast<__m512i>(sources), rounded)));
    } else if constexpr (std::is_same_v<T, Float16>) {
      return bit_cast<Packed<T, N>>(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
    } else {
      return Portable::pack<T, N>(values);
    }
  }

  static DN_INLINE Doubles to_double(Vector<float, 8> values) { return _mm512_cvtps_pd(values); }

  static DN_INLINE __mmask16 less(Floats a, Floats b) {
    return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ);
  }
  static DN_INLINE __mmask8 less(Doubles a, Doubles b) {
    return _mm512_cmp_pd_mask(a, b, _CMP_LT_OQ);
  }
  static DN_INLINE __mmask16 not_less_equal(Floats a, Floats b) {
    return _mm512_cmp_ps_mask(a, b, _CMP_NLE_UQ);
  }
  static DN_INLINE __mmask8 not_less_equal(Doubles a, Doubles b) {
    return _mm512_cmp_pd_mask(a, b, _CMP_NLE_UQ);
  }
  static DN_INLINE Floats select(__mmask16 mask, Floats a, Floats b) {
    return _mm512_mask_blend_ps(mask, b, a);
  }
  static DN_INLINE Doubles select(__mmask8 mask, Doubles a, Doubles b) {
    return _mm512_mask_blend_pd(mask, b, a);
  }

  static DN_INLINE unsigned to_bits(unsigned mask) { return mask; }

  template <class Mask>
  static DN_INLINE Mask from_bits(unsigned bits) {
    return static_cast<Mask>(bits);
  }

  template <class Words>
  static DN_INLINE unsigned at_least(Words a, Words b) {
    const auto left = bit_cast<__m512i>(a), right = bit_cast<__m512i>(b);
    return sizeof(a[0]) == 4 ? _mm512_cmpge_epu32_mask(left, right)
                             : _mm512_cmpge_epu64_mask(left, right);
  }

  static DN_INLINE Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
  static DN_INLINE Doubles min(Doubles a, Doubles b) { return _mm512_min_pd(a, b); }
  static DN_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
  static DN_INLINE Doubles max(Doubles a, Doubles b) { return _mm512_max_pd(a, b); }
  static DN_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static DN_INLINE Doubles fma(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }
  static DN_INLINE Floats sqrt(Floats x) { return _mm512_sqrt_ps(x); }
  static DN_INLINE Doubles sqrt(Doubles x) { return _mm512_sqrt_pd(x); }
  static DN_INLINE Floats rough_rsqrt(Floats x) { return _mm512_rsqrt14_ps(x); }

  // x - floor(x), or 0 for an infinity.
  static DN_INLINE Floats fraction(Floats x) {
    return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  }
  // x * 2^floor(exponent)
  static DN_INLINE Floats scale_by_power_of_two(Floats x, Floats exponent) {
    return _mm512_scalef_ps(x, exponent);
  }
};

}  // namespace dnnl_norm::cpu
