// Decodes rows of `a`, and panels of an (n, k) weight, into words.
#pragma once

#include "kernels/gemm/isa/avx512/primitives.h"

namespace jaxcoll::kernels::JAXCOLL_ISA {

// Up to kWordColumns columns of `b`, and the panel to decode them to.
struct WordPanel {
  const std::byte* in;
  int64_t stride;  // of the rows as stored, in bytes
  int64_t depth;
  int64_t columns;
  uint32_t* out;
};

// An odd depth ends in part of a word, whose rest is zero.
template <DType kType>
void decode_row(const std::byte* in, int64_t depth, uint32_t* out) {
  for (int64_t k = 0; k < depth; k += kWordDepthUnit) {
    Words words[kWordDepthUnit / kPerWord / kLanes];
    decode_along<kType>(in + k * kSize<kType>, first_bits(depth - k), words);
    JAXCOLL_UNROLL
    for (const Words& vector : words) {
      store(out, vector);
      out += kLanes;
    }
  }
}

// What as_weight() adds to the sum over the words of `a` from `first` to `end`.
JAXCOLL_INLINE int32_t excess_of(const uint32_t* words, int64_t first, int64_t end) {
  Sum sums = {};
  for (; first < end; first += kLanes) {
    accumulate(sums, _mm512_maskz_loadu_epi32(first_bits(end - first), words + first),
               as_weight(Words{}));
  }
  int32_t total = 0;
  JAXCOLL_UNROLL
  for (int i = 0; i < kLanes; ++i) total += static_cast<int32_t>(sums[i]);
  return total;
}

// Transposing before decoding moves up to four times fewer bytes. Spare columns repeat the last.
template <DType kType>
void decode_transposed_panel(const WordPanel& work, Prefetch& ahead) {
  const WordPanel p = work;  // a copy cannot alias the stores
  const int64_t length = p.depth * kSize<kType>;
  Fetcher<2> fetcher(ahead);
  for (int64_t first = 0; first < kWordColumns; first += kLanes) {
    uint32_t* out = p.out + first;
    for (int64_t at = 0; at < length; at += kVectorBytes) {
      const uint64_t mask = first_bits(length - at);
      Words raw[kLanes];
      JAXCOLL_UNROLL
      for (int j = 0; j < kLanes; ++j) {
        raw[j] = load_bytes(p.in + lesser(first + j, p.columns - 1) * p.stride + at, mask);
      }
      transpose(raw);
      JAXCOLL_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (i % (kPerWord * kSize<kType>) == 0) fetcher.step();
        Words words[kExpansion<kType>];
        decode_lanes<kType>(raw[i], words);
        JAXCOLL_UNROLL
        for (int w = 0; w < kExpansion<kType>; ++w, out += kWordColumns)
          store(out, as_weight(words[w]));
      }
    }
  }
  fetcher.leave_rest(ahead);
}

}  // namespace jaxcoll::kernels::JAXCOLL_ISA
