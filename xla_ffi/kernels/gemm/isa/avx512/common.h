// The AVX-512 loops multiply 32-bit words of unscaled operands. In each build a word is an f32,
// two bf16 or four int8. Those are neighbours along K, and one instruction adds all their products
// to a sum. This is what the builds share, with each other and with AMX.
#pragma once

#include "kernels/gemm/isa/avx512/instructions.h"
#include "kernels/gemm/isa/support.h"

namespace jaxcoll::kernels::JAXCOLL_ISA {

using Words = __m512i;

// A panel is this many columns of `b`, by step along K and then by column.
inline constexpr int64_t kWordColumns = 64;
// Decoders may write on to the next multiple of this depth.
inline constexpr int64_t kWordDepthUnit = 64;

inline constexpr int kPanelVectors = kWordColumns / kLanes;

// `count` may be negative, or more than 64.
JAXCOLL_INLINE uint64_t first_bits(int64_t count) {
  return count >= 64 ? ~uint64_t{0} : count <= 0 ? 0 : (uint64_t{1} << count) - 1;
}

// Bytes outside the mask are zero, and are not read.
JAXCOLL_INLINE Words load_bytes(const std::byte* in, uint64_t mask) {
  return _mm512_maskz_loadu_epi8(mask, in);
}

// Constants for permutes.
template <class T, int kCount>
struct Table {
  alignas(kVectorBytes) T values[kCount];

  JAXCOLL_INLINE Words vector(int i) const {
    return load<Words>(reinterpret_cast<const std::byte*>(values) + i * kVectorBytes);
  }
};

template <class T, int kCount, class Rule>
consteval Table<T, kCount> make_table(Rule rule) {
  Table<T, kCount> table = {};
  for (int i = 0; i < kCount; ++i) table.values[i] = static_cast<T>(rule(i));
  return table;
}

// Each round of zips rotates the bits of a lane's index by one, until the vector's are the lowest.
JAXCOLL_INLINE void transpose(Words (&x)[kLanes]) {
  static constexpr auto kZip = make_table<uint32_t, 32>([](int i) { return i % 2 * 16 + i / 2; });
  JAXCOLL_UNROLL
  for (int round = 0; round < 4; ++round) {
    Words y[kLanes];
    JAXCOLL_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      y[i] = _mm512_permutex2var_epi32(x[i / 2], kZip.vector(i % 2), x[i / 2 + kLanes / 2]);
    }
    JAXCOLL_UNROLL
    for (int i = 0; i < kLanes; ++i) x[i] = y[i];
  }
}

}  // namespace jaxcoll::kernels::JAXCOLL_ISA
