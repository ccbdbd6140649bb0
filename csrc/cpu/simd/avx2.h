// AVX2, with FMA and F16C. portable.h describes the operations, and simd.h those on pairs.
#pragma once

#include "cpu/simd/sse2.h"

namespace dnnl_norm::cpu {

struct Avx2 : Sse2 {
  static constexpr int kVectorBytes = 32;
  static constexpr bool kHasPairs = true;

  using Floats = Vector<float, 8>;
  using Doubles = Vector<double, 4>;
  using FloatMask = Vector<int32_t, 8>;

  template <class Bits>
  static DN_INLINE Bits read_some(const void* from, int count) {
    if constexpr (sizeof(Bits) == 32) {
      const int bytes = count * sizeof(Bits{}[0]);
      const auto mask = Vector<int, 8>{0, 4, 8, 12, 16, 20, 24, 28} < bytes;
      return bit_cast<Bits>(
          _mm256_maskload_ps(static_cast<const float*>(from), bit_cast<__m256i>(mask)));
    } else {
      return Portable::read_some<Bits>(from, count);
    }
  }

  template <class Bits>
  static DN_INLINE void write_streaming(void* to, Bits bits) {
    if constexpr (sizeof(Bits) == 32) {
      _mm256_stream_si256(static_cast<__m256i*>(to), bit_cast<__m256i>(bits));
    } else {
      Sse2::write_streaming(to, bits);
    }
  }

  template <class T, int N>
  static DN_INLINE Vector<Compute<T>, N> unpack(Packed<T, N> bits) {
    using Result = Vector<Compute<T>, N>;
    [[maybe_unused]] constexpr bool kFloat16 = std::is_same_v<T, Float16>;
    if constexpr (sizeof(T) == 2 && N == 8) {
      const auto raw = bit_cast<__m128i>(bits);
      if (kFloat16) return bit_cast<Result>(_mm256_cvtph_ps(raw));
      // The broadcast is part of the load, which leaves one shuffle.
      const auto sources = Vector<uint32_t, 8>{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
      return bit_cast<Result>(
          _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(raw), bit_cast<__m256i>(sources)));
    } else if constexpr (sizeof(T) == 2 && N == 4) {
      const auto raw = _mm_cvtsi64_si128(bit_cast<int64_t>(bits));
      return kFloat16 ? bit_cast<Result>(_mm_cvtph_ps(raw))
                      : bit_cast<Result>(_mm_unpacklo_epi16(_mm_setzero_si128(), raw));
    } else {
      return Portable::unpack<T, N>(bits);
    }
  }

  template <class T, int N>
  static DN_INLINE Packed<T, N> pack(Vector<Compute<T>, N> values) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      const auto raw = bit_cast<__m256i>(round_to_bfloat16<N>(values));
      return bit_cast<Packed<T, N>>(
          _mm_packus_epi32(_mm256_castsi256_si128(raw), _mm256_extracti128_si256(raw, 1)));
    } else if constexpr (std::is_same_v<T, Float16>) {
      return bit_cast<Packed<T, N>>(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
    } else {
      return Portable::pack<T, N>(values);
    }
  }

  static DN_INLINE Doubles to_double(Vector<float, 4> values) { return _mm256_cvtps_pd(values); }

  using Portable::not_less_equal;
  static DN_INLINE FloatMask not_less_equal(Floats a, Floats b) {
    return bit_cast<FloatMask>(_mm256_cmp_ps(a, b, _CMP_NLE_UQ));
  }

  template <class Mask>
  static DN_INLINE unsigned to_bits(Mask mask) {
    return sizeof(mask[0]) == 4 ? _mm256_movemask_ps(bit_cast<__m256>(mask))
                                : _mm256_movemask_pd(bit_cast<__m256d>(mask));
  }

  static DN_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
  static DN_INLINE Doubles min(Doubles a, Doubles b) { return _mm256_min_pd(a, b); }
  static DN_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
  static DN_INLINE Doubles max(Doubles a, Doubles b) { return _mm256_max_pd(a, b); }
  static DN_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  static DN_INLINE Doubles fma(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }
  static DN_INLINE Floats sqrt(Floats x) { return _mm256_sqrt_ps(x); }
  static DN_INLINE Doubles sqrt(Doubles x) { return _mm256_sqrt_pd(x); }
  static DN_INLINE Floats rough_rsqrt(Floats x) { return _mm256_rsqrt_ps(x); }

  // From a pair of bfloat16 elements, or from the floats that go with them.
  template <int kIndex>
  static DN_INLINE Floats load_in_unpack_order(const BFloat16* from) {
    return unpack_part<kIndex>(read<PairOfHalves>(from));
  }

  template <int kIndex>
  static DN_INLINE Floats load_in_unpack_order(const float* from) {
    return _mm256_loadu2_m128(from + 4 * kIndex + 8, from + 4 * kIndex);
  }

  template <int kIndex>
  static DN_INLINE void store_in_unpack_order(float* to, Floats values) {
    _mm256_storeu2_m128(to + 4 * kIndex + 8, to + 4 * kIndex, values);
  }

  template <class T, int kIndex>
  static DN_INLINE FloatMask part_from_bits(unsigned bits, PairPart<T, kIndex> part) {
    return bit_cast<FloatMask>((own_bits(part) & bits) == own_bits(part));
  }

  template <class T, int kIndex>
  static DN_INLINE Floats load_part_where(unsigned bits, const T* from, PairPart<T, kIndex> part) {
    if constexpr (kInUnpackOrder<T>) {
      const PairOfHalves own{1,   2,   4,    8,    16,   32,   64,    128,
                             256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
      const auto open = (own & static_cast<uint16_t>(bits)) == own;
      return unpack_part<kIndex>(read<PairOfHalves>(from) & bit_cast<PairOfHalves>(open));
    } else {
      const Floats values = unpack<T, 8>(read<Packed<T, 8>>(from + 8 * kIndex));
      // "Sign" keeps its first operand where the second is positive, and clears it where that is 0.
      return bit_cast<Floats>(
          _mm256_sign_epi32(bit_cast<__m256i>(values), bit_cast<__m256i>(own_bits(part) & bits)));
    }
  }

  template <class T>
  static DN_INLINE unsigned pair_to_bits(FloatMask first, FloatMask second) {
    if constexpr (kInUnpackOrder<T>) {
      const auto words = _mm256_packs_epi32(bit_cast<__m256i>(first), bit_cast<__m256i>(second));
      // Each byte of bits comes twice, so the middle two are the ones.
      return static_cast<unsigned>(_mm256_movemask_epi8(_mm256_packs_epi16(words, words))) >> 8;
    } else {
      return to_bits(first) | to_bits(second) << 8;
    }
  }

  // Two parts in unpack order, as sixteen bfloat16 elements. It rounds as pack() does.
  static DN_INLINE __m256i pack_pair(Floats first, Floats second) {
    const auto order = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    const auto a = _mm256_shuffle_epi8(bit_cast<__m256i>(first), order);
    const auto b = _mm256_shuffle_epi8(bit_cast<__m256i>(second), order);
    const auto low = _mm256_unpacklo_epi64(a, b), high = _mm256_unpackhi_epi64(a, b);
    // The top bit of `low` carries. Taking 1 from it first, where `high` is even, settles ties.
    const auto even = _mm256_andnot_si256(high, _mm256_set1_epi16(1));
    return _mm256_add_epi16(high, _mm256_srli_epi16(_mm256_subs_epu16(low, even), 15));
  }

 private:
  using PairOfHalves = Vector<uint16_t, kPairLanes>;

  template <int kIndex>
  static DN_INLINE Floats unpack_part(PairOfHalves bits) {
    const auto zero = _mm256_setzero_si256(), raw = bit_cast<__m256i>(bits);
    return bit_cast<Floats>(kIndex ? _mm256_unpackhi_epi16(zero, raw)
                                   : _mm256_unpacklo_epi16(zero, raw));
  }

  // Which of a pair's sixteen bits belongs to each lane of the part.
  template <class T, int kIndex>
  static DN_INLINE Vector<uint32_t, 8> own_bits(PairPart<T, kIndex>) {
    const Vector<uint32_t, 8> unpacked{1, 2, 4, 8, 256, 512, 1024, 2048};
    const Vector<uint32_t, 8> straight{1, 2, 4, 8, 16, 32, 64, 128};
    return kInUnpackOrder<T> ? unpacked << 4 * kIndex : straight << 8 * kIndex;
  }
};

}  // namespace dnnl_norm::cpu
