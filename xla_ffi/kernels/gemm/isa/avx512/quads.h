// The primitives for words that are four int8, whose sums are exact in an int32. singles.h says
// what each one does.
#pragma once

#include "kernels/gemm/isa/avx512/common.h"

namespace jaxcoll::kernels::JAXCOLL_ISA {

inline constexpr int64_t kPerWord = 4;
using Sum = S32;

constexpr bool holds(DType type) { return type == DType::kS8; }

template <DType kType>
inline constexpr int kExpansion = 1;

// One side of the instruction is unsigned, so the weight gets 128 added. A sum is then too large by
// that of `a` with a weight of zeros.
JAXCOLL_INLINE Words as_weight(Words x) { return Words(U32(x) ^ 0x80808080); }

JAXCOLL_INLINE void accumulate(Sum& sum, Words x, Words y) { add_products_of_quads(sum, y, x); }

template <DType kType>
JAXCOLL_INLINE void decode_along(const std::byte* in, uint64_t mask, Words (&out)[1]) {
  out[0] = load_bytes(in, mask);
}

template <DType kType>
JAXCOLL_INLINE void decode_across(const std::byte* in, int64_t stride, uint64_t mask, int64_t rows,
                                  Words (&out)[kPanelVectors]) {
  // Unpacking stays within 16 bytes, so each 16 first get four columns of each result.
  static constexpr auto kDeal = make_table<uint32_t, 16>([](int i) { return i % 4 * 4 + i / 4; });
  Words x[kPerWord];
  JAXCOLL_UNROLL
  for (int i = 0; i < kPerWord; ++i) {
    const Words row = load_bytes(in + i * stride, i < rows ? mask : 0);
    x[i] = _mm512_permutex2var_epi32(row, kDeal.vector(0), row);
  }
  const Words even[2] = {_mm512_unpacklo_epi8(x[0], x[2]), _mm512_unpackhi_epi8(x[0], x[2])};
  const Words odd[2] = {_mm512_unpacklo_epi8(x[1], x[3]), _mm512_unpackhi_epi8(x[1], x[3])};
  JAXCOLL_UNROLL
  for (int64_t half = 0; half < 2; ++half) {
    out[2 * half] = _mm512_unpacklo_epi8(even[half], odd[half]);
    out[2 * half + 1] = _mm512_unpackhi_epi8(even[half], odd[half]);
  }
}

template <DType kType>
JAXCOLL_INLINE void decode_lanes(Words raw, Words (&out)[1]) {
  out[0] = raw;
}

}  // namespace jaxcoll::kernels::JAXCOLL_ISA
