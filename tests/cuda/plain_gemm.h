// Stands in for cuBLASLt, without its scales.
#pragma once

#include "cuda/device/numbers.h"
#include "cuda/plan.h"

namespace jaxcoll::gpu::test {

// Computes the elements `first`, `first + step`, ... of the result.
JAXCOLL_DEVICE inline void plain_gemm(const Product& product, size_t first, size_t step) {
  const GemmShape& shape = product.shape;
  for (size_t at = first; at < shape.m * shape.n; at += step) {
    const size_t row = at / shape.n;
    const size_t column = at % shape.n;
    float sum = 0;
    for (size_t k = 0; k < shape.k; ++k) {
      const size_t in_b =
          shape.is_b_k_by_n ? k * shape.b_stride + column : column * shape.b_stride + k;
      sum += read_float(shape.a_type, product.a, row * shape.k + k) *
             read_float(shape.b_type, product.b, in_b);
    }
    write_float(shape.c_type, product.c, row * shape.c_stride + column, sum);
  }
}

}  // namespace jaxcoll::gpu::test
