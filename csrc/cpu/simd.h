// Arithmetic on one register of floats or doubles.
#pragma once

#include <limits>

#include "cpu/vector.h"

namespace dnnl_norm::cpu {

template <class A>
struct Simd {
  static constexpr bool kIsFloat = std::is_same_v<A, float>;
  static constexpr int kLanes = kVectorBytes / sizeof(A);
  static constexpr int kMantissaBits = std::numeric_limits<A>::digits - 1;
  static constexpr int kExponentBias = std::numeric_limits<A>::max_exponent - 1;

  using Scalar = A;
  using Value = Vector<A, kLanes>;
  using Word = std::conditional_t<kIsFloat, uint32_t, uint64_t>;
  using Words = Vector<Word, kLanes>;

  static DN_INLINE Value broadcast(A x) { return x - Value{}; }

  template <class T, class Count = Full>
  static DN_INLINE Value load(const T* from, Count count = {}) {
    const auto values = unpack<T, kLanes>(read<Packed<T, kLanes>>(from, count));
    if constexpr (std::is_same_v<Compute<T>, A>) {
      return values;
    } else {
      return to_double<kLanes>(values);
    }
  }

#if defined(__AVX2__)
  // `from` holds the twin's elements, or floats that go with them.
  template <class From, class T, int kIndex>
  static DN_INLINE Value load(const From* from, Half<T, kIndex>) {
    if constexpr (!kIsWoven<T>) {
      return load(from + kIndex * kLanes);
    } else if constexpr (std::is_same_v<From, T>) {
      return unpack_woven<kIndex>(read<Packed<T, 16>>(from, Full{}));
    } else {
      return _mm256_loadu2_m128(from + 4 * kIndex + 8, from + 4 * kIndex);
    }
  }
#endif

  // Only whole vectors stream.
  template <class T, class Count = Full>
  static DN_INLINE void store(T* to, Value values, Count count = {}, bool streaming = false) {
    const auto bits = pack<T, kLanes>(values);
    if (std::is_same_v<Count, Full> && streaming) {
      write_streaming(to, bits);
    } else {
      write(to, bits, count);
    }
  }

#if defined(__AVX512F__)
  using Mask = std::conditional_t<kIsFloat, __mmask16, __mmask8>;

  template <int kPredicate>
  static DN_INLINE Mask compare(Value a, Value b) {
    if constexpr (kIsFloat) {
      return _mm512_cmp_ps_mask(a, b, kPredicate);
    } else {
      return _mm512_cmp_pd_mask(a, b, kPredicate);
    }
  }
  static DN_INLINE Mask less(Value a, Value b) { return compare<_CMP_LT_OQ>(a, b); }
  static DN_INLINE Mask not_less_equal(Value a, Value b) { return compare<_CMP_NLE_UQ>(a, b); }
  static DN_INLINE unsigned to_bits(Mask mask) { return mask; }
  static DN_INLINE Mask from_bits(unsigned bits) { return static_cast<Mask>(bits); }
  static DN_INLINE Value select(Mask mask, Value a, Value b) {
    if constexpr (kIsFloat) {
      return _mm512_mask_blend_ps(mask, b, a);
    } else {
      return _mm512_mask_blend_pd(mask, b, a);
    }
  }
#else
  using Mask = decltype(Value{} < Value{});

  static DN_INLINE Mask less(Value a, Value b) { return a < b; }
  static DN_INLINE Mask not_less_equal(Value a, Value b) {
#if defined(__AVX2__)
    if constexpr (kIsFloat) return bit_cast<Mask>(_mm256_cmp_ps(a, b, _CMP_NLE_UQ));
#endif
    return ~(a <= b);
  }
  static DN_INLINE unsigned to_bits(Mask mask) {
#if defined(__AVX2__)
    return kIsFloat ? _mm256_movemask_ps(bit_cast<__m256>(mask))
                    : _mm256_movemask_pd(bit_cast<__m256d>(mask));
#elif defined(__x86_64__)
    return kIsFloat ? _mm_movemask_ps(bit_cast<__m128>(mask))
                    : _mm_movemask_pd(bit_cast<__m128d>(mask));
#else
    unsigned bits = 0;
    for (int lane = 0; lane < kLanes; ++lane) bits |= mask[lane] & (1u << lane);
    return bits;
#endif
  }
  static DN_INLINE Mask from_bits(unsigned bits) {
    static constexpr uint32_t kSingles[] = {1, 2, 4, 8, 16, 32, 64, 128};
    static constexpr uint32_t kPairs[] = {1, 1, 2, 2, 4, 4, 8, 8};
    const auto own = read<Vector<uint32_t, kVectorBytes / 4>>(kIsFloat ? kSingles : kPairs, Full{});
    return bit_cast<Mask>((own & bits) == own);
  }
  static DN_INLINE Value select(Mask mask, Value a, Value b) {
    return bit_cast<Value>((mask & bit_cast<Mask>(a)) | (~mask & bit_cast<Mask>(b)));
  }
#endif

  static DN_INLINE Mask both(Mask a, Mask b) { return a & b; }
  static DN_INLINE Mask first_lanes(int count) { return from_bits((1u << count) - 1); }

  static DN_INLINE bool all_below(Words words, Word limit) {
#if defined(__AVX512F__)
    const auto a = bit_cast<__m512i>(words), b = bit_cast<__m512i>(Words{} + limit);
    return (kIsFloat ? _mm512_cmpge_epu32_mask(a, b) : _mm512_cmpge_epu64_mask(a, b)) == 0;
#else
    return to_bits(bit_cast<Mask>(words >= limit)) == 0;
#endif
  }

  // a * b + c, fused where the instruction set can.
  static DN_INLINE Value fma(Value a, Value b, Value c) {
#if defined(__AVX512F__)
    if constexpr (kIsFloat) {
      return _mm512_fmadd_ps(a, b, c);
    } else {
      return _mm512_fmadd_pd(a, b, c);
    }
#elif defined(__AVX2__)
    if constexpr (kIsFloat) {
      return _mm256_fmadd_ps(a, b, c);
    } else {
      return _mm256_fmadd_pd(a, b, c);
    }
#else
    return a * b + c;
#endif
  }

  static DN_INLINE Value sqrt(Value x) {
#if defined(__AVX512F__)
    if constexpr (kIsFloat) return _mm512_sqrt_ps(x);
    if constexpr (!kIsFloat) return _mm512_sqrt_pd(x);
#elif defined(__AVX2__)
    if constexpr (kIsFloat) return _mm256_sqrt_ps(x);
    if constexpr (!kIsFloat) return _mm256_sqrt_pd(x);
#else
    for (int lane = 0; lane < kLanes; ++lane) x[lane] = static_cast<A>(__builtin_sqrt(x[lane]));
    return x;
#endif
  }

  static constexpr int kRoughBits = kVectorBytes == 64 ? 14 : 11;

  // 1 / sqrt(x), to kRoughBits or more.
  static DN_INLINE Value rough_rsqrt(Value x) {
#if defined(__AVX512F__)
    if constexpr (kIsFloat) return _mm512_rsqrt14_ps(x);
#elif defined(__AVX2__)
    if constexpr (kIsFloat) return _mm256_rsqrt_ps(x);
#elif defined(__x86_64__)
    if constexpr (kIsFloat) return _mm_rsqrt_ps(x);
#endif
    return A(1) / sqrt(x);
  }

  // Adding this to a small number rounds it, and leaves the integer in the low bits.
  static constexpr A kRounder = A(1.5) * A(Word{1} << kMantissaBits);
  static constexpr double kLn2 = 0.693147180559945309417;

  // exp(r) * 2^n, for |r| <= ln(2) / 2, with `rounded` = n + kRounder and 2^n a normal number.
  static DN_INLINE Value scaled_exp(Value r, Value rounded) {
    constexpr int kDegree = kIsFloat ? 7 : 13;
    double factorial = 1;
#pragma GCC unroll 16
    for (int term = 2; term <= kDegree; ++term) factorial *= term;
    Value sum = broadcast(A(1 / factorial));
#pragma GCC unroll 16
    for (int term = kDegree; term > 0; --term) {
      factorial /= term;
      sum = fma(sum, r, broadcast(A(1 / factorial)));
    }
    return sum * bit_cast<Value>((bit_cast<Words>(rounded) + kExponentBias) << kMantissaBits);
  }

  // Results too small to be normal come out as the smallest normal number.
  static DN_INLINE Value exp(Value x) {
    constexpr A kLn2High = A(0.693145751953125);  // Few bits, so its multiples are exact.
    constexpr A kLn2Low = A(1.42860682030941723212e-6);
    const Value lowest = broadcast(A((1 - kExponentBias) * kLn2));
    x = select(less(x, lowest), lowest, x);
    const Value rounded = fma(x, broadcast(A(1 / kLn2)), broadcast(kRounder));
    const Value n = rounded - kRounder;
    const Value r = fma(n, broadcast(-kLn2Low), fma(n, broadcast(-kLn2High), x));
    return select(less(broadcast(kExponentBias), n), broadcast(std::numeric_limits<A>::infinity()),
                  scaled_exp(r, rounded));
  }

  // Calls visit(first lane, doubles) for each register of doubles that `values` fills.
  template <class Visit>
  static DN_INLINE void as_doubles(Value values, Visit visit) {
    if constexpr (kIsFloat) {
      struct Halves {
        Vector<float, kLanes / 2> low, high;
      };
      const auto halves = bit_cast<Halves>(values);
      visit(0, to_double<kLanes / 2>(halves.low));
      visit(kLanes / 2, to_double<kLanes / 2>(halves.high));
    } else {
      visit(0, values);
    }
  }

  static DN_INLINE double total(Value values) {
    Vector<double, kVectorBytes / 8> wide{};
    as_doubles(values, [&](int, auto part) DN_LAMBDA { wide += part; });
    Vector<double, 2> pair{};
#pragma GCC unroll 4
    for (int lane = 0; lane < kVectorBytes / 8; lane += 2) {
      pair += Vector<double, 2>{wide[lane], wide[lane + 1]};
    }
    return pair[0] + pair[1];
  }
};

}  // namespace dnnl_norm::cpu
