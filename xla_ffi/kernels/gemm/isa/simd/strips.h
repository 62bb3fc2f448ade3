// The loops that read a (k, n) weight straight from memory.
#pragma once

#include "kernels/gemm/isa/simd/dots.h"

namespace jaxcoll::kernels::JAXCOLL_ISA {

// sums += (a @ b) * factors, for a few rows and some adjacent strips: columns that are read
// together.
struct Strips {
  const float* a;
  int64_t a_stride;
  const std::byte* b;
  int64_t b_stride;  // in bytes
  int64_t depth;
  int64_t spacing;       // for wide types: the distance along K between the `depth` rows
  int64_t count;         // of strips, each strip_vectors() wide
  const float* factors;  // one for each column
  float* sums;           // by strip, row and column
  int64_t sums_stride;   // between strips
  float* partial;        // for 8-bit types: as many zeros as there are sums, before and after
};

// Narrow tiles need more columns to have enough independent sums.
constexpr int strip_vectors(int64_t element_size, int64_t rows) {
  return element_size == 1 || rows == 1 ? 8 : rows == 2 ? 4 : 2;
}

// Rows that are read side by side lie far apart, and the next turn takes their neighbours. Each is
// then one long stream, which a core reads up to twice as fast as adjacent rows that share pages.
// Calls turn(first, count, spacing), with fewer than `streams` rows only for the last.
template <class Turn>
JAXCOLL_INLINE void for_each_turn(Range rows, int64_t streams, const Turn& turn) {
  while (rows.size() >= streams) {
    // An odd spacing spreads the streams over the cache's sets.
    const int64_t spacing = (rows.size() / streams - 1) | 1;
    for (int64_t i = 0; i < spacing; ++i) turn(rows.begin + i, streams, spacing);
    rows.begin += streams * spacing;
  }
  if (rows.size() > 0) turn(rows.begin, rows.size(), 1);
}

inline constexpr int64_t kStreamAhead = 4 * kCacheLine;

// For wide types: a strip's sums stay in registers.
template <DType kType, int kRows>
void multiply_strips(const Strips& work) {
  constexpr int kWidth = strip_vectors(kSize<kType>, kRows);
  constexpr int kStep = kWidth < 4 ? kWidth : 4;
  constexpr int64_t kColumns = kWidth * kLanes;
  constexpr int64_t kBytes = kColumns * kSize<kType>;
  const Strips s = work;  // a copy cannot alias the stores

  for (int64_t strip = 0; strip < s.count; ++strip) {
    F32 sums[kRows][kWidth];
    clear(sums);
    for (int64_t k = 0; k < s.depth; ++k) {
      const std::byte* const in = s.b + strip * kBytes + k * s.spacing * s.b_stride;
      prefetch_span<kBytes>(in, kStreamAhead);
      JAXCOLL_UNROLL
      for (int v = 0; v < kWidth; v += kStep) {
        F32 b[kStep];
        decode<kType>(in + v * kLanes * kSize<kType>, b);
        add_outer(s.a + k * s.spacing, s.a_stride, b, v, sums);
      }
    }
    JAXCOLL_UNROLL
    for (int v = 0; v < kWidth; ++v) {
      const int64_t column = strip * kColumns + v * kLanes;
      const F32 factor = load<F32>(s.factors + column);
      JAXCOLL_UNROLL
      for (int i = 0; i < kRows; ++i) {
        float* out = s.sums + strip * s.sums_stride + i * kColumns + v * kLanes;
        store(out, mul_add(sums[i][v], factor, load<F32>(out)));
      }
    }
  }
}

// For 8-bit types and one or two rows, where decoding leaves no time to broadcast `a` again. kDepth
// of its columns stay in registers, and pass over all of s.partial, which is by vector and row.
template <DType kType, int kRows, int kDepth>
class BytePass {
 public:
  [[gnu::noinline]] static void run(const Strips& s, int64_t first, int64_t spacing) {
    F32 a[kDepth][kRows];
    alignas(kCacheLine) Slots slots[2];
    const int64_t stride = spacing * s.b_stride;
    const std::byte* in = s.b + first * s.b_stride;
    JAXCOLL_UNROLL
    for (int k = 0; k < kDepth; ++k) {
      JAXCOLL_UNROLL
      for (int i = 0; i < kRows; ++i) a[k][i] = splat(s.a[i * s.a_stride + first + k * spacing]);
    }
    fill(in, stride, slots[0]);
    float* sums = s.partial;
    for (const std::byte* const last = in + (s.count - 1) * 2 * kHalf;; in += 2 * kHalf) {
      JAXCOLL_UNROLL
      for (int k = 0; k < kDepth; ++k) prefetch(in + k * stride, 2 * kStreamAhead);
      fill(in + kHalf, stride, slots[1]);
      add(a, in, stride, slots[0], sums);
      if (in != last) fill(in + 2 * kHalf, stride, slots[0]);
      add(a, in + kHalf, stride, slots[1], sums + kHalf * kRows);
      sums += 2 * kHalf * kRows;
      if (in == last) return;
    }
  }

 private:
  static constexpr int kVectors = strip_vectors(1, kRows) / 2;
  static constexpr int64_t kHalf = kVectors * kLanes;  // of a strip
  using Slots = std::byte[kDepth][2 * kHalf];

  JAXCOLL_INLINE static void fill(const std::byte* in, int64_t stride, Slots& slots) {
    if constexpr (kIsFp8<kType>) {
      JAXCOLL_UNROLL
      for (int k = 0; k < kDepth; ++k) stash<kType>(in + k * stride, slots[k]);
      asm volatile("" : "+m"(slots));  // or the compiler keeps them in registers
    }
  }

  JAXCOLL_INLINE static void add(const F32 (&a)[kDepth][kRows], const std::byte* in, int64_t stride,
                                 const Slots& slots, float* out) {
    JAXCOLL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      F32 sums[kRows];
      JAXCOLL_UNROLL
      for (int k = 0; k < kDepth; ++k) {
        const F32 b = read_vector<kType>(in + k * stride, slots[k], v);
        JAXCOLL_UNROLL
        for (int i = 0; i < kRows; ++i) {
          if (k == 0) sums[i] = mul_add(a[k][i], b, load<F32>(out + (v * kRows + i) * kLanes));
          if (k > 0) accumulate(sums[i], a[k][i], b);
        }
      }
      JAXCOLL_UNROLL
      for (int i = 0; i < kRows; ++i) store(out + (v * kRows + i) * kLanes, sums[i]);
    }
  }
};

template <DType kType, int kRows>
void multiply_byte_strips(const Strips& work) {
  constexpr int kDepth = 4;
  const Strips s = work;  // a copy cannot alias the stores
  for_each_turn({0, s.depth}, kDepth, [&](int64_t first, int64_t count, int64_t spacing) {
    if (count == kDepth) return BytePass<kType, kRows, kDepth>::run(s, first, spacing);
    for (int64_t k = first; k < first + count; ++k) BytePass<kType, kRows, 1>::run(s, k, 1);
  });

  constexpr int64_t kColumns = strip_vectors(1, kRows) * kLanes;
  for (int64_t strip = 0; strip < s.count; ++strip) {
    for (int64_t j = 0; j < kColumns; j += kLanes) {
      const int64_t column = strip * kColumns + j;
      const F32 factor = load<F32>(s.factors + column);
      JAXCOLL_UNROLL
      for (int i = 0; i < kRows; ++i) {
        float* const partial = s.partial + column * kRows + i * kLanes;
        float* const out = s.sums + strip * s.sums_stride + i * kColumns + j;
        store(out, mul_add(load<F32>(partial), factor, load<F32>(out)));
        store(partial, F32{});
      }
    }
  }
}

}  // namespace jaxcoll::kernels::JAXCOLL_ISA
