// Turns a matrix of floats into 8-bit values, with a scale for each row or each column.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/gemm/gemm.h"

namespace jaxcoll {

struct Quantization {
  const std::byte* in;  // dense and row-major
  DType from;
  int64_t rows;
  int64_t columns;
  bool by_columns;
  DType to;
  std::byte* values;  // shaped like `in`
  float* scales;      // one for each row, or each column
};

// From f32, bf16 or f16 to e4m3fn, e5m2 or s8.
bool can_quantize(DType from, DType to);

// A scale is the largest magnitude divided by the top of `to`'s range, but at least the smallest
// normal f32, and 1 for zeros. A NaN makes it NaN. The values are x * (1 / scale), to nearest even.
// jaxcoll/_src/matmul/scaling.py gives the same bits.
void quantize(const Quantization& job, const Team& team);

}  // namespace jaxcoll
