// One bit for each element of a CPU tensor. _recompute/compact.py describes the operators.
//
// The loops compare and copy bit patterns, so one serves all dtypes of a size. They are bound by
// memory at the baseline's vector width, and so need no build for each instruction set.
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>

#include <cstring>
#include <limits>

#include "ops/allocation.h"
#include "ops/checks.h"
#include "ops/compact/parallel.h"
#include "ops/registration.h"

namespace dnnl_norm::compact {
namespace {

// Elements are taken in blocks of a fixed size, which is what lets the compiler vectorize at -O2.
constexpr int64_t kBlock = 64, kBlockBytes = kBlock / 8;

int64_t bytes_for_bits(int64_t count) { return (count + 7) / 8; }

// Calls `visit` with a zero of the signed integer type that is as wide as `dtype`.
template <class Visit>
void with_word_type(at::ScalarType dtype, const Visit& visit) {
  switch (dtype) {
    case at::kBool:
      return visit(int8_t{});
    case at::kHalf:
    case at::kBFloat16:
      return visit(int16_t{});
    case at::kFloat:
      return visit(int32_t{});
    case at::kDouble:
      return visit(int64_t{});
    default:
      TORCH_CHECK_NOT_IMPLEMENTED(
          false, "expected dtype bool, float32, float64, bfloat16 or float16, but got ", dtype);
  }
}

template <class Word>
Word word_of(const at::Scalar& value, at::ScalarType dtype) {
  return *static_cast<const Word*>(at::scalar_tensor(value, dtype).const_data_ptr());
}

template <class Word, class Test>
inline void pack_block(const Word* words, uint8_t* bits, Test is_set) {
  uint8_t flags[kBlock];
  for (int index = 0; index < kBlock; ++index) flags[index] = is_set(words[index]);
  for (int byte = 0; byte < kBlockBytes; ++byte) {
    uint64_t eight;
    std::memcpy(&eight, flags + 8 * byte, 8);
    bits[byte] = eight * 0x0102040810204080 >> 56;  // The product gathers each byte's lowest bit.
  }
}

template <class Word, class Test>
void pack_words(const Word* words, int64_t count, uint8_t* bits, Test is_set) {
  const int64_t blocks = count / kBlock, rest = count % kBlock;
  for_ranges(blocks, kBlock, [=](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      pack_block(words + block * kBlock, bits + block * kBlockBytes, is_set);
    }
  });
  if (rest == 0) return;
  Word last_words[kBlock] = {};
  uint8_t last_bits[kBlockBytes];
  std::copy_n(words + blocks * kBlock, rest, last_words);
  pack_block(last_words, last_bits, is_set);
  std::copy_n(last_bits, bytes_for_bits(rest), bits + blocks * kBlockBytes);
}

template <class Word>
void unpack_words(const uint8_t* bits, int64_t count, Word value, Word* words) {
  Word spread[256][8];  // The eight elements that each byte stands for.
  for (int byte = 0; byte < 256; ++byte) {
    for (int bit = 0; bit < 8; ++bit) spread[byte][bit] = byte >> bit & 1 ? value : 0;
  }
  for_ranges(count / 8, 8, [bits, words, &spread](int64_t begin, int64_t end) {
    for (int64_t byte = begin; byte < end; ++byte) {
      std::memcpy(words + 8 * byte, spread[bits[byte]], sizeof(spread[0]));
    }
  });
  if (count % 8) std::copy_n(spread[bits[count / 8]], count % 8, words + count / 8 * 8);
}

Tensor pack_bits(const Tensor& tensor, bool only_positive) {
  TORCH_CHECK(tensor.defined(), "expected a tensor, but got None");
  check_dense(tensor, "tensor");
  check_storage(tensor, "tensor");
  Tensor bits = at::empty({bytes_for_bits(tensor.numel())}, tensor.options().dtype(at::kByte));
  const auto dtype = tensor.scalar_type();
  with_word_type(dtype, [&](auto zero) {
    using Word = decltype(zero);
    constexpr Word kMagnitude = std::numeric_limits<Word>::max();  // All bits but the sign.
    const auto pack = [&](auto is_set) {
      pack_words(static_cast<const Word*>(tensor.const_data_ptr()), tensor.numel(),
                 bits.mutable_data_ptr<uint8_t>(), is_set);
    };
    if (!only_positive || dtype == at::kBool) {
      return pack([](Word word) { return Word(word & kMagnitude) != 0; });
    }
    // As integers, only the NaNs with a sign lie between minus infinity and zero.
    const Word minus_infinity = word_of<Word>(-std::numeric_limits<double>::infinity(), dtype);
    pack([=](Word word) { return (word > minus_infinity) & (word != 0); });
  });
  return bits;
}

Tensor unpack_bits(const Tensor& bits, c10::SymIntArrayRef sizes, c10::SymIntArrayRef strides,
                   at::ScalarType dtype, const at::Scalar& value) {
  TORCH_CHECK(bits.defined(), "expected bits to be a tensor, but got None");
  check_storage(bits, "bits");
  Tensor result = allocate_strided(sizes, strides, bits.options().dtype(dtype));
  check_dense(result, "the result");
  TORCH_CHECK_VALUE(bits.scalar_type() == at::kByte && bits.is_contiguous() &&
                        bits.numel() == bytes_for_bits(result.numel()),
                    "expected bits to be ", bytes_for_bits(result.numel()), " contiguous bytes");
  with_word_type(dtype, [&](auto zero) {
    using Word = decltype(zero);
    unpack_words(bits.const_data_ptr<uint8_t>(), result.numel(), word_of<Word>(value, dtype),
                 static_cast<Word*>(result.mutable_data_ptr()));
  });
  return result;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(dnnl_norm, m) {
  define(m, "_pack_bits(Tensor tensor, bool only_positive) -> Tensor", Use::kAnywhere);
  m.impl("_pack_bits", torch::dispatch(c10::DispatchKey::CPU, pack_bits));
  define(m,
         "_unpack_bits(Tensor bits, SymInt[] sizes, SymInt[] strides, ScalarType dtype, "
         "Scalar value) -> Tensor",
         Use::kAnywhere);
  m.impl("_unpack_bits", torch::dispatch(c10::DispatchKey::CPU, unpack_bits));
}

}  // namespace dnnl_norm::compact
