// Vector types, and how each element type gets between memory and registers.
//
// These are the compiler's own vector extensions, which become SSE2 or NEON in the baseline build.
// Intrinsics fill in what they cannot express or compile badly.
#pragma once

#if defined(__x86_64__)
// GCC 12 warns about the operands that its own AVX-512 intrinsics leave undefined.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include "common/dtype.h"

#define DN_LAMBDA __attribute__((always_inline))
// For hot loops, which get better registers in a function of their own.
#define DN_NOINLINE __attribute__((noinline))

namespace dnnl_norm::cpu {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};

template <class T, int N>
using Vector = typename VectorOf<T, N>::type;

// The bits of N elements of type T.
template <class T, int N>
using Packed = Vector<std::conditional_t<sizeof(T) == 2, uint16_t, T>, N>;

// How many lanes an access covers: all of them, or an int below the vector's length.
struct Full {};

// Or one of the two vectors of a twin (see twin.h) of elements of type T. The address that goes
// with it is the twin's.
template <class T, int kIndex>
struct Half {};

// Woven halves hold elements 0-3 and 8-11, then 4-7 and 12-15. That is the order in which AVX2
// unpacks without crossing the middle of a register.
template <class T>
inline constexpr bool kIsWoven = std::is_same_v<T, BFloat16>;

template <class Bits>
DN_INLINE Bits read(const void* from, Full) {
  Bits bits;
  memcpy(&bits, from, sizeof(Bits));
  return bits;
}

template <class Bits>
DN_INLINE void write(void* to, Bits bits, Full) {
  memcpy(to, &bits, sizeof(Bits));
}

// The other lanes are zero.
template <class Bits>
DN_INLINE Bits read(const void* from, int count) {
  Bits bits{};
  const unsigned bytes = count * sizeof(bits[0]);
#if defined(__AVX512F__)
  if constexpr (sizeof(Bits) == 64) {
    return bit_cast<Bits>(_mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, from));
  } else if constexpr (sizeof(Bits) == 32) {
    return bit_cast<Bits>(_mm256_maskz_loadu_epi8((1u << bytes) - 1, from));
  } else if constexpr (sizeof(Bits) == 16) {
    return bit_cast<Bits>(_mm_maskz_loadu_epi8((1u << bytes) - 1, from));
  }
#elif defined(__AVX2__)
  if constexpr (sizeof(Bits) == 32) {
    const auto mask = Vector<int, 8>{0, 4, 8, 12, 16, 20, 24, 28} < static_cast<int>(bytes);
    return bit_cast<Bits>(
        _mm256_maskload_ps(static_cast<const float*>(from), bit_cast<__m256i>(mask)));
  }
#endif
  memcpy(&bits, from, bytes);
  return bits;
}

template <class Bits>
DN_INLINE void write(void* to, Bits bits, int count) {
  const unsigned bytes = count * sizeof(bits[0]);
#if defined(__AVX512F__)
  if constexpr (sizeof(Bits) == 64) {
    return _mm512_mask_storeu_epi8(to, (uint64_t{1} << bytes) - 1, bit_cast<__m512i>(bits));
  } else if constexpr (sizeof(Bits) == 32) {
    return _mm256_mask_storeu_epi8(to, (1u << bytes) - 1, bit_cast<__m256i>(bits));
  }
#endif
  memcpy(to, &bits, bytes);
}

// A store that bypasses the cache. `to` is aligned to the vector's size.
template <class Bits>
DN_INLINE void write_streaming(void* to, Bits bits) {
#if defined(__AVX512F__)
  if constexpr (sizeof(Bits) == 64) {
    return _mm512_stream_si512(static_cast<__m512i*>(to), bit_cast<__m512i>(bits));
  }
#endif
#if defined(__AVX2__)
  if constexpr (sizeof(Bits) == 32) {
    return _mm256_stream_si256(static_cast<__m256i*>(to), bit_cast<__m256i>(bits));
  }
#endif
#if defined(__x86_64__)
  if constexpr (sizeof(Bits) == 16) {
    return _mm_stream_si128(static_cast<__m128i*>(to), bit_cast<__m128i>(bits));
  }
#endif
  write(to, bits, Full{});
}

// Makes this thread's streaming stores visible to the others.
DN_INLINE void finish_streaming() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

// Into the first level of cache, since Zen 5 reads a tenth slower by way of the second. `index` may
// lie outside the array.
template <class T>
DN_INLINE void prefetch(const T* array, int64_t index) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(array) + index * sizeof(T);
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 3);
}

template <class T, int N>
DN_INLINE Vector<Compute<T>, N> unpack(Packed<T, N> bits) {
  using Result = Vector<Compute<T>, N>;
  [[maybe_unused]] constexpr bool kBrain = std::is_same_v<T, BFloat16>;
  if constexpr (sizeof(T) >= 4) {
    return bits;
#if defined(__AVX512F__)
  } else if constexpr (sizeof(T) == 2 && N == 16) {
    const auto raw = bit_cast<__m256i>(bits);
    if (!kBrain) return bit_cast<Result>(_mm512_cvtph_ps(raw));
    const auto sources = Vector<uint32_t, 16>{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return bit_cast<Result>(_mm512_maskz_permutexvar_epi16(
        0xaaaaaaaa, bit_cast<__m512i>(sources << 16), _mm512_castsi256_si512(raw)));
#endif
#if defined(__AVX2__)
  } else if constexpr (sizeof(T) == 2 && N == 8) {
    const auto raw = bit_cast<__m128i>(bits);
    if (!kBrain) return bit_cast<Result>(_mm256_cvtph_ps(raw));
    // The broadcast is part of the load, which leaves one shuffle.
    const auto sources = Vector<uint32_t, 8>{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
    return bit_cast<Result>(
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(raw), bit_cast<__m256i>(sources)));
  } else if constexpr (sizeof(T) == 2 && N == 4) {
    const auto raw = _mm_cvtsi64_si128(bit_cast<int64_t>(bits));
    return kBrain ? bit_cast<Result>(_mm_unpacklo_epi16(_mm_setzero_si128(), raw))
                  : bit_cast<Result>(_mm_cvtph_ps(raw));
#endif
  } else if constexpr (kBrain) {
    return bit_cast<Result>(__builtin_convertvector(bits, Vector<uint32_t, N>) << 16);
  } else if constexpr (sizeof(T) == 1) {
    return __builtin_convertvector(__builtin_convertvector(bits, Vector<int32_t, N>), Result);
  } else {
    Result result{};
    for (int lane = 0; lane < N; ++lane) result[lane] = widen(T{bits[lane]});
    return result;
  }
}

// Rounds away the low half of each lane, to nearest with ties to even.
template <int N>
DN_INLINE Vector<uint16_t, N> round_to_high_halves(Vector<uint32_t, N> words) {
  using Result = Vector<uint16_t, N>;
#if defined(__AVX512F__)
  const auto raw = bit_cast<__m512i>(words), down = bit_cast<__m512i>(words + 0x7fffu);
  const auto odd = _mm512_test_epi32_mask(raw, _mm512_set1_epi32(0x10000));
  const auto rounded = _mm512_mask_add_epi32(down, odd, raw, _mm512_set1_epi32(0x8000));
  const Vector<uint16_t, 32> sources{1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
  return bit_cast<Result>(
      _mm512_castsi512_si256(_mm512_permutexvar_epi16(bit_cast<__m512i>(sources), rounded)));
#else
  words = (words + 0x7fffu + (words >> 16 & 1u)) >> 16;
#if defined(__AVX2__)
  const auto raw = bit_cast<__m256i>(words);
  return bit_cast<Result>(
      _mm_packus_epi32(_mm256_castsi256_si128(raw), _mm256_extracti128_si256(raw, 1)));
#else
  return __builtin_convertvector(words, Result);
#endif
#endif
}

// Rounds as narrow() does. A NaN bound for bfloat16 must have its low 16 bits clear, or rounding
// could carry it into another value. Arithmetic keeps that so for NaNs that it makes, and for those
// that come from bfloat16 inputs; Table sees to the coefficients.
template <class T, int N>
DN_INLINE Packed<T, N> pack(Vector<Compute<T>, N> values) {
  using Result = Packed<T, N>;
  if constexpr (sizeof(T) >= 4) {
    return values;
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return round_to_high_halves<N>(bit_cast<Vector<uint32_t, N>>(values));
#if defined(__AVX512F__)
  } else if constexpr (std::is_same_v<T, Float16>) {
    return bit_cast<Result>(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  } else if constexpr (std::is_same_v<T, Float16>) {
    return bit_cast<Result>(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#endif
  } else if constexpr (sizeof(T) == 1) {
    values = values == values ? values : 0.f;
    values = values < -128.f ? -128.f : values > 127.f ? 127.f : values;
    return __builtin_convertvector(bit_cast<Vector<int32_t, N>>(values + 0x1.8p23f), Result);
  } else {
    Result result{};
    for (int lane = 0; lane < N; ++lane) result[lane] = narrow<T>(values[lane]).bits;
    return result;
  }
}

#if defined(__AVX2__)
template <int kIndex>
DN_INLINE Vector<float, 8> unpack_woven(Vector<uint16_t, 16> bits) {
  const auto zero = _mm256_setzero_si256(), raw = bit_cast<__m256i>(bits);
  return bit_cast<Vector<float, 8>>(kIndex ? _mm256_unpackhi_epi16(zero, raw)
                                           : _mm256_unpacklo_epi16(zero, raw));
}
#endif

template <int N>
DN_INLINE Vector<double, N> to_double(Vector<float, N> values) {
#if defined(__AVX512F__)
  return _mm512_cvtps_pd(values);
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(values);
#else
  return Vector<double, N>{values[0], values[1]};
#endif
}

}  // namespace dnnl_norm::cpu
