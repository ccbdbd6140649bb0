// Arithmetic on one register of floats or doubles, and the words that the CPU kernels use for it.
//
//   element       A value in a tensor, of type T. Arithmetic on it is in type A, float or double.
//   vector, lane  One register of A, and one place in it.
//   unpack, pack  Convert a vector's worth of elements to A, and back.
//   mask, bits    A truth value per lane: in the form that comparisons give, and as an integer.
//   count         How much of a vector an access covers: Full, an int below kLanes, or a PairPart.
//   pair, part    Two neighbouring vectors of floats that AVX2 loads, masks and stores as one, and
//                 either of the two. That halves the work on addresses and workspace bits, and
//                 lets bfloat16 be rounded sixteen lanes at a time.
//   unpack order  The parts of a bfloat16 pair hold elements 0-3 and 8-11, then 4-7 and 12-15,
//                 which AVX2 unpacks without crossing the middle of a register. Coefficients are
//                 loaded in that order too.
//   bundle        A few vectors that go through a long formula in step (bundle.h).
//   streaming     Of a store: it bypasses the cache.
//   stream        A run of addresses that a loop follows, beside others (norm/streams.h).
//
// Each instruction set has a file here, and a kernel library of its own. These are the compiler's
// vector extensions and not at::vec, which lacks streaming stores and conversions between masks
// and bits. Without torch's headers the kernels also compile quickly, and for any architecture.
#pragma once

#include <limits>

#if defined(__AVX512F__)
#include "cpu/simd/avx512.h"
#define DN_ISA Avx512
#elif defined(__AVX2__)
#include "cpu/simd/avx2.h"
#define DN_ISA Avx2
#elif defined(__x86_64__)
#include "cpu/simd/sse2.h"
#define DN_ISA Sse2
#else
#include "cpu/simd/portable.h"
#define DN_ISA Portable
#endif

namespace dnnl_norm::cpu {

using Isa = DN_ISA;
inline constexpr int kVectorBytes = Isa::kVectorBytes;

// `I` is a parameter so that the operations on pairs need to exist only where they are used.
template <class A, class I = Isa>
struct Simd {
  static constexpr bool kIsFloat = std::is_same_v<A, float>;
  static constexpr bool kHasPairs = I::kHasPairs && kIsFloat;
  static constexpr int kLanes = kVectorBytes / sizeof(A);
  static constexpr int kMantissaBits = std::numeric_limits<A>::digits - 1;
  static constexpr int kExponentBias = std::numeric_limits<A>::max_exponent - 1;
  static constexpr int kRoughBits = I::kRoughBits;

  using Scalar = A;
  using Value = Vector<A, kLanes>;
  using Mask = decltype(I::less(Value{}, Value{}));
  using Word = std::conditional_t<kIsFloat, uint32_t, uint64_t>;
  using Words = Vector<Word, kLanes>;

  static DN_INLINE Value broadcast(A x) { return x - Value{}; }

  template <class T>
  static DN_INLINE Value load(const T* from, Full = {}) {
    return from_elements<T>(read<Packed<T, kLanes>>(from));
  }

  // The other lanes are zero.
  template <class T>
  static DN_INLINE Value load(const T* from, int count) {
    return from_elements<T>(I::template read_some<Packed<T, kLanes>>(from, count));
  }

  // `from` holds the pair's elements, or floats that go with them.
  template <class From, class T, int kIndex>
  static DN_INLINE Value load(const From* from, PairPart<T, kIndex>) {
    if constexpr (kInUnpackOrder<T>) {
      return I::template load_in_unpack_order<kIndex>(from);
    } else {
      return load(from + kIndex * kLanes);
    }
  }

  // Elements, or zero where their bit is clear.
  template <class T, class Count>
  static DN_INLINE Value load_where(unsigned bits, const T* from, Count count) {
    return select(from_bits(bits), load(from, count), broadcast(0));
  }

  template <class T, int kIndex>
  static DN_INLINE Value load_where(unsigned bits, const T* from, PairPart<T, kIndex> part) {
    return I::load_part_where(bits, from, part);
  }

  template <class T>
  static DN_INLINE void store(T* to, Value values, Full = {}, bool streaming = false) {
    const auto bits = I::template pack<T, kLanes>(values);
    streaming ? I::write_streaming(to, bits) : write(to, bits);
  }

  // Only whole vectors stream.
  template <class T>
  static DN_INLINE void store(T* to, Value values, int count, bool /*streaming*/ = false) {
    I::write_some(to, I::template pack<T, kLanes>(values), count);
  }

  // `to` receives floats that go with the pair's elements.
  template <class T, int kIndex>
  static DN_INLINE void store(A* to, Value values, PairPart<T, kIndex>) {
    if constexpr (kInUnpackOrder<T>) {
      I::template store_in_unpack_order<kIndex>(to, values);
    } else {
      store(to + kIndex * kLanes, values);
    }
  }

  // `to` is aligned to the pair if it streams.
  template <class T>
  static DN_INLINE void store_pair(T* to, Value first, Value second, bool streaming) {
    if constexpr (kInUnpackOrder<T>) {
      const auto bits = I::pack_pair(first, second);
      streaming ? I::write_streaming(to, bits) : write(to, bits);
    } else {
      store(to, first, Full{}, streaming);
      store(to + kLanes, second, Full{}, streaming);
    }
  }

  // Calls visit(count) for each part of a pair of T or, where there are none, for one Full vector.
  template <class T, class Visit>
  static DN_INLINE void for_each_part(Visit visit) {
    if constexpr (kHasPairs) {
      visit(PairPart<T, 0>{});
      visit(PairPart<T, 1>{});
    } else {
      visit(Full{});
    }
  }

  static DN_INLINE Mask less(Value a, Value b) { return I::less(a, b); }
  static DN_INLINE Mask not_less_equal(Value a, Value b) { return I::not_less_equal(a, b); }
  static DN_INLINE Mask both(Mask a, Mask b) { return a & b; }
  static DN_INLINE Value select(Mask mask, Value a, Value b) { return I::select(mask, a, b); }
  static DN_INLINE Mask first_lanes(int count) { return from_bits((1u << count) - 1); }

  static DN_INLINE unsigned to_bits(Mask mask) { return I::to_bits(mask); }

  // Of both parts' masks, in the order of the elements.
  template <class T>
  static DN_INLINE unsigned pair_to_bits(Mask first, Mask second) {
    return I::template pair_to_bits<T>(first, second);
  }

  template <class Count = Full>
  static DN_INLINE Mask from_bits(unsigned bits, Count = {}) {
    return I::template from_bits<Mask>(bits);
  }

  template <class T, int kIndex>
  static DN_INLINE Mask from_bits(unsigned bits, PairPart<T, kIndex> part) {
    return I::part_from_bits(bits, part);
  }

  static DN_INLINE bool all_below(Words words, Word limit) {
    return I::to_bits(I::at_least(words, Words{} + limit)) == 0;
  }

  // NaN stays NaN.
  static DN_INLINE Value at_most(Value x, A limit) { return I::min(broadcast(limit), x); }
  static DN_INLINE Value at_least(Value x, A limit) { return I::max(broadcast(limit), x); }

  static DN_INLINE Value abs(Value x) {
    return bit_cast<Value>(bit_cast<Words>(x) & ~Word{0} >> 1);
  }

  static DN_INLINE Value fma(Value a, Value b, Value c) { return I::fma(a, b, c); }
  static DN_INLINE Value sqrt(Value x) { return I::sqrt(x); }
  static DN_INLINE Value rough_rsqrt(Value x) { return I::rough_rsqrt(x); }

  // Adding this to a small number rounds it, and leaves the integer in the low bits.
  static constexpr A kRounder = A(1.5) * A(Word{1} << kMantissaBits);
  // The same, but it leaves the integer with the bias that a float's exponent has.
  static constexpr A kExponentRounder = kRounder + kExponentBias;

  // 2^n from n + kExponentRounder. Just beyond the normal numbers, it is 0 or infinity.
  static DN_INLINE Value power_of_two(Value rounded) {
    return bit_cast<Value>(bit_cast<Words>(rounded) << kMantissaBits);
  }

  // Calls visit(first lane, doubles) for each register of doubles that `values` fills.
  template <class Visit>
  static DN_INLINE void as_doubles(Value values, Visit visit) {
    if constexpr (kIsFloat) {
      struct Halves {
        Vector<float, kLanes / 2> low, high;
      };
      const auto halves = bit_cast<Halves>(values);
      visit(0, I::to_double(halves.low));
      visit(kLanes / 2, I::to_double(halves.high));
    } else {
      visit(0, values);
    }
  }

  static DN_INLINE double total(Value values) {
    Vector<double, kVectorBytes / 8> wide{};
    as_doubles(values, [&](int, auto part) DN_LAMBDA { wide += part; });
    Vector<double, 2> two{};
#pragma GCC unroll 4
    for (int lane = 0; lane < kVectorBytes / 8; lane += 2) {
      two += Vector<double, 2>{wide[lane], wide[lane + 1]};
    }
    return two[0] + two[1];
  }

 private:
  template <class T>
  static DN_INLINE Value from_elements(Packed<T, kLanes> bits) {
    const auto values = I::template unpack<T, kLanes>(bits);
    if constexpr (std::is_same_v<Compute<T>, A>) {
      return values;
    } else {
      return I::to_double(values);
    }
  }
};

}  // namespace dnnl_norm::cpu
