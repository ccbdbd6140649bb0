// A pack is what one thread moves in one instruction: 16 bytes, or 8 of int8.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/device.cuh"

namespace dnnl_norm::gpu {

template <class T>
inline constexpr int kLanes = sizeof(T) == 1 ? 8 : 16 / sizeof(T);

// Whether every pointer is null or can be accessed by packs.
template <class T, class... Pointers>
bool pack_aligned(const Pointers*... pointers) {
  return (reinterpret_cast<uintptr_t>(pointers) | ...) % (kLanes<T> * sizeof(T)) == 0;
}

// As widen and narrow, through the GPU's own conversions.
template <class T>
DN_DEVICE Compute<T> to_compute(T x) {
  if constexpr (std::is_same_v<T, Float16>) {
    return __half2float(__ushort_as_half(x.bits));
  } else {
    return widen(x);
  }
}

template <class T>
DN_DEVICE T from_compute(Compute<T> x) {
  if constexpr (std::is_same_v<T, Float16>) {
    return {__half_as_ushort(__float2half_rn(x))};
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return {__bfloat16_as_ushort(__float2bfloat16_rn(x))};
  } else {
    return narrow<T>(x);
  }
}

// Whether a later kernel reads the same bytes. If not, they should be the first to leave L2.
enum class Reuse { kLater, kNever };

// Elements stay packed in 32-bit words until used, so a load in flight holds few registers.
template <class T>
class Pack {
  using A = Compute<T>;
  static constexpr int kWords = kLanes<T> * sizeof(T) / 4;
  // What an access without alignment moves at a time.
  using Piece = std::conditional_t<sizeof(T) == 1, uint8_t,
                                   std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>>;
  static constexpr int kPerWord = 4 / sizeof(Piece), kPieceBits = 8 * sizeof(Piece);
  static constexpr int kPerElement = sizeof(T) / sizeof(Piece);

 public:
  DN_DEVICE Pack() {}

  DN_DEVICE explicit Pack(const A (&values)[kLanes<T>]) {
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      if constexpr (std::is_same_v<T, double>) {
        words_[w] = static_cast<uint32_t>(bit_cast<uint64_t>(values[w / 2]) >> w % 2 * 32);
      } else if constexpr (std::is_same_v<T, float>) {
        words_[w] = bit_cast<uint32_t>(values[w]);
      } else if constexpr (std::is_same_v<T, BFloat16>) {
        words_[w] = word_of(__floats2bfloat162_rn(values[2 * w], values[2 * w + 1]));
      } else if constexpr (std::is_same_v<T, Float16>) {
        words_[w] = word_of(__floats2half2_rn(values[2 * w], values[2 * w + 1]));
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          words_[w] |= uint32_t{static_cast<uint8_t>(narrow<T>(values[4 * w + i]))} << 8 * i;
        }
      }
    }
  }

  DN_DEVICE A operator[](int lane) const {
    if constexpr (std::is_same_v<T, double>) {
      return bit_cast<double>(uint64_t{words_[2 * lane + 1]} << 32 | words_[2 * lane]);
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      return bit_cast<float>(lane % 2 ? words_[lane / 2] & 0xffff0000u : words_[lane / 2] << 16);
    } else {
      return to_compute(bit_cast<T>(piece(lane)));
    }
  }

  template <Reuse kReuse>
  DN_DEVICE void load(const T* from) {
    const auto* vector =
        reinterpret_cast<const std::conditional_t<kWords == 4, uint4, uint2>*>(from);
    const auto value = kReuse == Reuse::kLater ? __ldg(vector) : __ldcs(vector);
    words_[0] = value.x, words_[1] = value.y;
    if constexpr (kWords == 4) words_[2] = value.z, words_[3] = value.w;
  }

  DN_DEVICE void store(T* to) const {
    if constexpr (kWords == 4) {
      *reinterpret_cast<uint4*>(to) = make_uint4(words_[0], words_[1], words_[2], words_[3]);
    } else {
      *reinterpret_cast<uint2*>(to) = make_uint2(words_[0], words_[1]);
    }
  }

  // These two take any address, and touch only the first `size` lanes. The pack must be new.
  DN_DEVICE void load_some(const T* from, int size) {
#pragma unroll
    for (int i = 0; i < kWords * kPerWord; ++i) {
      const uint32_t bits = i / kPerElement < size ? reinterpret_cast<const Piece*>(from)[i] : 0;
      words_[i / kPerWord] |= bits << i % kPerWord * kPieceBits;
    }
  }

  DN_DEVICE void store_some(T* to, int size) const {
#pragma unroll
    for (int i = 0; i < kWords * kPerWord; ++i) {
      if (i / kPerElement < size) reinterpret_cast<Piece*>(to)[i] = piece(i);
    }
  }

 private:
  template <class Pair>
  static DN_DEVICE uint32_t word_of(const Pair& pair) {
    return *reinterpret_cast<const uint32_t*>(&pair);
  }

  DN_DEVICE Piece piece(int i) const {
    return static_cast<Piece>(words_[i / kPerWord] >> i % kPerWord * kPieceBits);
  }

  uint32_t words_[kWords] = {};
};

}  // namespace dnnl_norm::gpu
