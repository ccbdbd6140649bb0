// The types that every instruction set shares. simd.h defines the vocabulary.
#pragma once

#include "common/dtype.h"

#define DN_LAMBDA __attribute__((always_inline))
// Each compiler takes only one order.
#ifdef __clang__
#define DN_MUTABLE_LAMBDA DN_LAMBDA mutable
#else
#define DN_MUTABLE_LAMBDA mutable DN_LAMBDA
#endif
// For hot loops, which get better registers in a function of their own.
#define DN_NOINLINE __attribute__((noinline))

namespace dnnl_norm::cpu {

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};

template <class T, int N>
using Vector = typename VectorOf<T, N>::type;

// The bits of N elements of type T.
template <class T, int N>
using Packed = Vector<std::conditional_t<sizeof(T) == 2, uint16_t, T>, N>;

// The count of an access that covers a whole vector.
struct Full {};

// The count of an access that covers part kIndex of a pair. The address is that of the pair.
template <class T, int kIndex>
struct PairPart {};

inline constexpr int kPairLanes = 16;

template <class T>
inline constexpr bool kInUnpackOrder = std::is_same_v<T, BFloat16>;

// Puts two parts in unpack order, stored one after the other, in the order of their elements.
template <class Value>
DN_INLINE void undo_unpack_order(Value* values) {
  for (int lane = 4; lane < 8; ++lane) {
    const Value value = values[lane];
    values[lane] = values[lane + 4];
    values[lane + 4] = value;
  }
}

template <class Bits>
DN_INLINE Bits read(const void* from) {
  Bits bits;
  memcpy(&bits, from, sizeof(Bits));
  return bits;
}

template <class Bits>
DN_INLINE void write(void* to, Bits bits) {
  memcpy(to, &bits, sizeof(Bits));
}

// Into the first level of cache, since Zen 5 reads a tenth slower by way of the second. `index` may
// lie outside the array.
template <class T>
DN_INLINE void prefetch(const T* array, int64_t index) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(array) + index * sizeof(T);
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 3);
}

}  // namespace dnnl_norm::cpu
