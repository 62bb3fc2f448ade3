// The AVX-512 inner loops, as their driver sees them.
//
// They multiply 32-bit words of unscaled operands. In one build a word is an f32. In the other it
// is a pair of bf16, neighbours along K, of which one instruction adds both products to an f32.
#pragma once

#include "kernels/path.h"

namespace jaxcoll::kernels {

// A panel is by step along K, then by column.
inline constexpr int64_t kWordColumns = 64;
// Decoders may write on to the next multiple of this depth.
inline constexpr int64_t kWordDepthUnit = 64;

// Up to kWordColumns columns of `b`, and the panel to decode them to.
struct WordPanel {
  const std::byte* in;
  int64_t stride;  // of the rows as stored, in bytes
  int64_t depth;
  int64_t columns;
  uint32_t* out;
};

// c (+)= row_factors * (a @ panel) * column_factors
struct WordProduct {
  const uint32_t* a;
  int64_t a_stride;
  int64_t rows;
  const uint32_t* panel;
  int64_t steps;
  int64_t columns;
  const float* row_factors;
  const float* column_factors;  // kWordColumns of them
  float* c;
  int64_t c_stride;
  bool accumulate;
};

inline constexpr int64_t kMaxWordDotRows = 8;

// c = a @ b.T for an (n, k) weight that is decoded in registers. Each run starts at a multiple of
// kWordDepthUnit, and its sums are multiplied by the scales of their row and column.
struct WordDots {
  const uint32_t* a;
  int64_t a_stride;
  int64_t rows;
  const std::byte* b;
  int64_t b_stride;  // in bytes
  int64_t columns;
  const Run* runs;
  int64_t run_count;
  const float* row_factors;  // by run and row
  const float* scales;
  const int64_t* outer;  // as in Scale
  float* c;
  int64_t c_stride;
};

// An odd depth ends in half a word, whose other half is zero. `ahead` loses the lines that a loop
// has fetched.
struct WordDecoder {
  void (*row)(const std::byte* in, int64_t depth, uint32_t* out);
  // For a (k, n) weight: fills the panel while it multiplies the first rows.
  void (*multiply)(const WordProduct& work, const WordPanel& b, Prefetch& ahead);
  // For an (n, k) weight, before WordLoops::multiply.
  void (*transposed_panel)(const WordPanel& work, Prefetch& ahead);
  void (*dots)(const WordDots& work);  // may be null
};

struct WordLoops {
  int64_t per_word;                           // elements
  const WordDecoder* (*decoder)(DType type);  // null if words cannot hold the type exactly
  void (*multiply)(const WordProduct& work, Prefetch& ahead);
};

namespace avx512 {
extern const WordLoops kLoops;
}
namespace avx512bf16 {
extern const WordLoops kLoops;
}

}  // namespace jaxcoll::kernels
