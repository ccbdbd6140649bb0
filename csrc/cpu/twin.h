// Twins: two neighbouring vectors of floats that AVX2 loads, masks and stores as one. That halves
// the work on addresses and workspace bits, and lets bfloat16 be rounded sixteen lanes at a time.
#pragma once

#include <algorithm>

#include "cpu/simd.h"

namespace dnnl_norm::cpu {

template <class S>
inline constexpr bool kHasTwins = kVectorBytes == 32 && S::kIsFloat;

inline constexpr int kTwinLanes = 16;

// Calls visit(part) for each Half of a twin of T or, where there are none, for one Full vector.
template <class S, class T, class Visit>
DN_INLINE void for_each_part(Visit visit) {
  if constexpr (kHasTwins<S>) {
    visit(Half<T, 0>{});
    visit(Half<T, 1>{});
  } else {
    visit(Full{});
  }
}

// Puts the values of two woven halves, stored one after the other, in the order of their elements.
template <class Value>
DN_INLINE void unweave_twin(Value* values) {
  std::swap_ranges(values + 4, values + 8, values + 8);
}

// The lanes of a part whose elements have their bit set.
template <class S, class Count>
DN_INLINE typename S::Mask lanes_of(unsigned bits, Count) {
  return S::from_bits(bits);
}

// Elements, or zero where their bit is clear.
template <class S, class T, class Count>
DN_INLINE typename S::Value load_where(unsigned bits, const T* from, Count count) {
  return S::select(S::from_bits(bits), S::load(from, count), S::broadcast(0));
}

// The bits of both halves' masks, in the order of the elements.
template <class T, class Mask>
unsigned twin_bits(Mask first, Mask second);

// `to` is aligned to the twin if it streams.
template <class T, class Value>
void store_twin(T* to, Value first, Value second, bool streaming);

#if defined(__AVX2__) && !defined(__AVX512F__)

template <class T, int kIndex>
DN_INLINE Vector<uint32_t, 8> own_bits(Half<T, kIndex>) {
  const Vector<uint32_t, 8> woven{1, 2, 4, 8, 256, 512, 1024, 2048};
  const Vector<uint32_t, 8> straight{1, 2, 4, 8, 16, 32, 64, 128};
  return kIsWoven<T> ? woven << 4 * kIndex : straight << 8 * kIndex;
}

template <class S, class T, int kIndex>
DN_INLINE typename S::Mask lanes_of(unsigned bits, Half<T, kIndex> half) {
  return bit_cast<typename S::Mask>((own_bits(half) & bits) == own_bits(half));
}

template <class S, class T, int kIndex>
DN_INLINE typename S::Value load_where(unsigned bits, const T* from, Half<T, kIndex> half) {
  if constexpr (kIsWoven<T>) {
    using Words = Vector<uint16_t, kTwinLanes>;
    const Words own{1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
    const auto open = (own & static_cast<uint16_t>(bits)) == own;
    return unpack_woven<kIndex>(read<Words>(from, Full{}) & bit_cast<Words>(open));
  } else {
    // "Sign" keeps its first operand where the second is positive, and clears it where that is 0.
    return bit_cast<typename S::Value>(_mm256_sign_epi32(bit_cast<__m256i>(S::load(from, half)),
                                                         bit_cast<__m256i>(own_bits(half) & bits)));
  }
}

template <class T, class Mask>
DN_INLINE unsigned twin_bits(Mask first, Mask second) {
  if constexpr (kIsWoven<T>) {
    const auto words = _mm256_packs_epi32(bit_cast<__m256i>(first), bit_cast<__m256i>(second));
    // Each byte of bits comes twice, so the middle two are the ones.
    return static_cast<unsigned>(_mm256_movemask_epi8(_mm256_packs_epi16(words, words))) >> 8;
  } else {
    return Simd<float>::to_bits(first) | Simd<float>::to_bits(second) << 8;
  }
}

// Rounds as pack() does.
DN_INLINE __m256i pack_woven(Vector<float, 8> first, Vector<float, 8> second) {
  const auto order = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
  const auto a = _mm256_shuffle_epi8(bit_cast<__m256i>(first), order);
  const auto b = _mm256_shuffle_epi8(bit_cast<__m256i>(second), order);
  const auto low = _mm256_unpacklo_epi64(a, b), high = _mm256_unpackhi_epi64(a, b);
  // The top bit of `low` carries. Taking 1 from it first, where `high` is even, settles ties.
  const auto even = _mm256_andnot_si256(high, _mm256_set1_epi16(1));
  return _mm256_add_epi16(high, _mm256_srli_epi16(_mm256_subs_epu16(low, even), 15));
}

template <class T, class Value>
DN_INLINE void store_twin(T* to, Value first, Value second, bool streaming) {
  using S = Simd<float>;
  if constexpr (kIsWoven<T>) {
    const auto bits = pack_woven(first, second);
    streaming ? write_streaming(to, bits) : write(to, bits, Full{});
  } else {
    S::store(to, first, Full{}, streaming);
    S::store(to + S::kLanes, second, Full{}, streaming);
  }
}

#endif

}  // namespace dnnl_norm::cpu
