// The operations of an instruction set, in the compiler's vector extensions alone. On AArch64 they
// become NEON. The other files inherit them, and replace those that compile badly.
#pragma once

#include "cpu/simd/vector.h"

namespace dnnl_norm::cpu {

struct Portable {
  static constexpr int kVectorBytes = 16;
  static constexpr bool kHasPairs = false;
  static constexpr bool kScalesByPowersOfTwo = false;  // Whether it has the last two of avx512.h.
  static constexpr int kRoughBits = 11;

  // The first `count` lanes. The others are zero.
  template <class Bits>
  static DN_INLINE Bits read_some(const void* from, int count) {
    Bits bits{};
    memcpy(&bits, from, static_cast<unsigned>(count * sizeof(bits[0])));
    return bits;
  }

  template <class Bits>
  static DN_INLINE void write_some(void* to, Bits bits, int count) {
    memcpy(to, &bits, static_cast<unsigned>(count * sizeof(bits[0])));
  }

  // `to` is aligned to the vector's size.
  template <class Bits>
  static DN_INLINE void write_streaming(void* to, Bits bits) {
    write(to, bits);
  }

  // Makes this thread's streaming stores visible to the others.
  static DN_INLINE void finish_streaming() {}

  static bool prefers_one_store_stream() { return false; }

  template <class T, int N>
  static DN_INLINE Vector<Compute<T>, N> unpack(Packed<T, N> bits) {
    using Result = Vector<Compute<T>, N>;
    if constexpr (sizeof(T) >= 4) {
      return bits;
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      return bit_cast<Result>(__builtin_convertvector(bits, Vector<uint32_t, N>) << 16);
    } else if constexpr (sizeof(T) == 1) {
      return __builtin_convertvector(__builtin_convertvector(bits, Vector<int32_t, N>), Result);
    } else {
      Result result{};
      for (int lane = 0; lane < N; ++lane) result[lane] = widen(T{bits[lane]});
      return result;
    }
  }

  // Rounds as narrow() does. A NaN bound for bfloat16 must have its low 16 bits clear, or rounding
  // could carry it into another value. Arithmetic keeps that so for NaNs that it makes, and for
  // those that come from bfloat16 inputs; Table sees to the coefficients.
  template <class T, int N>
  static DN_INLINE Packed<T, N> pack(Vector<Compute<T>, N> values) {
    using Result = Packed<T, N>;
    if constexpr (sizeof(T) >= 4) {
      return values;
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      return __builtin_convertvector(round_to_bfloat16<N>(values), Result);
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

  static DN_INLINE Vector<double, 2> to_double(Vector<float, 2> values) {
    return Vector<double, 2>{values[0], values[1]};
  }

  template <class Value>
  static DN_INLINE auto less(Value a, Value b) {
    return a < b;
  }

  template <class Value>
  static DN_INLINE auto not_less_equal(Value a, Value b) {
    return ~(a <= b);
  }

  template <class Mask, class Value>
  static DN_INLINE Value select(Mask mask, Value a, Value b) {
    return bit_cast<Value>((mask & bit_cast<Mask>(a)) | (~mask & bit_cast<Mask>(b)));
  }

  // A bit for each lane, the first lane's lowest.
  template <class Mask>
  static DN_INLINE unsigned to_bits(Mask mask) {
    unsigned bits = 0;
    for (unsigned lane = 0; lane < sizeof(mask) / sizeof(mask[0]); ++lane) {
      bits |= mask[lane] & (1u << lane);
    }
    return bits;
  }

  template <class Mask>
  static DN_INLINE Mask from_bits(unsigned bits) {
    static constexpr uint32_t kOfFloats[] = {1, 2, 4, 8, 16, 32, 64, 128};
    static constexpr uint32_t kOfDoubles[] = {1, 1, 2, 2, 4, 4, 8, 8};
    const auto own =
        read<Vector<uint32_t, sizeof(Mask) / 4>>(sizeof(Mask{}[0]) == 4 ? kOfFloats : kOfDoubles);
    return bit_cast<Mask>((own & bits) == own);
  }

  // Compares unsigned integers.
  template <class Words>
  static DN_INLINE auto at_least(Words a, Words b) {
    return a >= b;
  }

  // These two give `b` if either is NaN.
  template <class Value>
  static DN_INLINE Value min(Value a, Value b) {
    return select(a < b, a, b);
  }

  template <class Value>
  static DN_INLINE Value max(Value a, Value b) {
    return select(b < a, a, b);
  }

  // a * b + c, fused where the instruction set can.
  template <class Value>
  static DN_INLINE Value fma(Value a, Value b, Value c) {
    return a * b + c;
  }

  template <class Value>
  static DN_INLINE Value sqrt(Value x) {
    for (unsigned lane = 0; lane < sizeof(x) / sizeof(x[0]); ++lane) {
      x[lane] = __builtin_sqrt(x[lane]);
    }
    return x;
  }

  // 1 / sqrt(x), to kRoughBits or more.
  static DN_INLINE Vector<float, 4> rough_rsqrt(Vector<float, 4> x) { return 1.f / sqrt(x); }

 protected:
  // To nearest with ties to even, in the low half of each lane.
  template <int N>
  static DN_INLINE Vector<uint32_t, N> round_to_bfloat16(Vector<float, N> values) {
    const auto words = bit_cast<Vector<uint32_t, N>>(values);
    return (words + 0x7fffu + (words >> 16 & 1u)) >> 16;
  }
};

}  // namespace dnnl_norm::cpu
