// The multiply loops over panels of words. `ahead` loses the lines that a loop has fetched.
#pragma once

#include "kernels/gemm/isa/avx512/decode.h"

namespace jaxcoll::kernels::JAXCOLL_ISA {

inline constexpr int64_t kTileRows = 6;

// c (+)= row_factors * (a @ panel) * column_factors
struct WordProduct {
  const uint32_t* a;
  int64_t a_stride;
  int64_t rows;
  const uint32_t* panel;
  int64_t steps;
  int64_t columns;
  const float* row_factors;
  const int32_t* excess;        // by row, if sums are integers
  const float* column_factors;  // kWordColumns of them
  float* c;
  int64_t c_stride;
  bool accumulate;
};

// The sums of a few rows with a panel, in registers.
template <int kRows>
class Tile {
 public:
  JAXCOLL_INLINE Tile(const WordProduct& p, int64_t first) {
    JAXCOLL_UNROLL
    for (int i = 0; i < kRows; ++i) {
      a_[i] = p.a + (first + i) * p.a_stride;
      JAXCOLL_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        sums_[i][v] = Sum{};
        if constexpr (kHasIntegerSums) sums_[i][v] = Sum(S32{} - p.excess[first + i]);
        prefetch(p.c + (first + i) * p.c_stride, (v + 1) * kVectorBytes - 1);
      }
    }
  }

  JAXCOLL_INLINE void add(int64_t step, const Words (&b)[kPanelVectors]) {
    JAXCOLL_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const auto x = Words(U32{} + a_[i][step]);
      JAXCOLL_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) accumulate(sums_[i][v], x, b[v]);
    }
  }

  // All loads come first: rows of `c` are often a page apart, and a load would then wait for the
  // store before it.
  JAXCOLL_INLINE void finish(const WordProduct& p, int64_t first) {
    const int64_t stride = p.c_stride;
    float* const c = p.c + first * stride;
    const uint64_t written = first_bits(p.columns);
    const uint64_t read = p.accumulate ? written : 0;
    F32 results[kRows][kPanelVectors];
    JAXCOLL_UNROLL
    for (int i = 0; i < kRows; ++i) {
      JAXCOLL_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        const F32 old = _mm512_maskz_loadu_ps(read >> (v * kLanes), c + i * stride + v * kLanes);
        results[i][v] = _mm512_fmadd_ps(to_float(sums_[i][v]) * p.row_factors[first + i],
                                        load<F32>(p.column_factors + v * kLanes), old);
      }
    }
    JAXCOLL_UNROLL
    for (int i = 0; i < kRows; ++i) {
      JAXCOLL_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        _mm512_mask_storeu_ps(c + i * stride + v * kLanes, written >> (v * kLanes), results[i][v]);
      }
    }
  }

 private:
  const uint32_t* a_[kRows];
  Sum sums_[kRows][kPanelVectors];
};

template <int kRows>
void multiply_tile(const WordProduct& p, int64_t first, Prefetch& ahead) {
  Tile<kRows> tile(p, first);
  Fetcher<2> fetcher(ahead);
  const uint32_t* panel = p.panel;
  for (int64_t step = 0, steps = p.steps; step < steps; ++step, panel += kWordColumns) {
    fetcher.step();
    Words b[kPanelVectors];
    JAXCOLL_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) b[v] = load<Words>(panel + v * kLanes);
    tile.add(step, b);
  }
  fetcher.leave_rest(ahead);
  tile.finish(p, first);
}

inline void multiply_from(const WordProduct& work, int64_t first, Prefetch& ahead) {
  static constexpr decltype(&multiply_tile<1>) kByRows[kTileRows] = {
      multiply_tile<1>, multiply_tile<2>, multiply_tile<3>,
      multiply_tile<4>, multiply_tile<5>, multiply_tile<6>};
  for (; first < work.rows; first += kTileRows) {
    kByRows[lesser(work.rows - first, kTileRows) - 1](work, first, ahead);
  }
}

// A tile that leaves enough registers for decoding has at most this many rows.
inline constexpr int kDecodingRows = 4;

// Moves `w` on by one step. A tile that is not the last keeps the panel for the others.
template <DType kType, bool kIsLast>
JAXCOLL_INLINE void decode_step(WordPanel& w, uint64_t mask, int64_t rows,
                                Words (&b)[kPanelVectors]) {
  decode_across<kType>(w.in, w.stride, mask, rows, b);
  JAXCOLL_UNROLL
  for (Words& words : b) words = as_weight(words);
  w.in += kPerWord * w.stride;
  JAXCOLL_UNROLL
  for (int v = 0; v < (kIsLast ? 0 : kPanelVectors); ++v, w.out += kLanes) store(w.out, b[v]);
}

template <DType kType, int kRows, bool kIsLast>
void multiply_decoding_tile(const WordProduct& p, const WordPanel& weight, Prefetch& ahead) {
  WordPanel w = weight;
  Tile<kRows> tile(p, 0);
  Fetcher<2> fetcher(ahead);
  const uint64_t mask = first_bits(w.columns);
  const int64_t whole = w.depth / kPerWord;
  Words b[kPanelVectors];
  for (int64_t step = 0; step < whole; ++step) {
    JAXCOLL_UNROLL
    for (int i = 0; i < (kIsLast ? kPerWord : 1); ++i) fetcher.step();
    decode_step<kType, kIsLast>(w, mask, kPerWord, b);
    tile.add(step, b);
  }
  if (w.depth % kPerWord != 0) {
    decode_step<kType, kIsLast>(w, mask, w.depth % kPerWord, b);
    tile.add(whole, b);
  }
  fetcher.leave_rest(ahead);
  tile.finish(p, 0);
}

// For a (k, n) weight: fills the panel while it multiplies the first rows.
template <DType kType>
void multiply_decoding(const WordProduct& work, const WordPanel& b, Prefetch& ahead) {
  static constexpr decltype(&multiply_decoding<kType>) kByRows[kDecodingRows + 1] = {
      multiply_decoding_tile<kType, 1, true>, multiply_decoding_tile<kType, 2, true>,
      multiply_decoding_tile<kType, 3, true>, multiply_decoding_tile<kType, 4, true>,
      multiply_decoding_tile<kType, 4, false>};
  kByRows[lesser(work.rows - 1, kDecodingRows)](work, b, ahead);
  multiply_from(work, kDecodingRows, ahead);
}

}  // namespace jaxcoll::kernels::JAXCOLL_ISA
