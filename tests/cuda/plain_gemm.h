// Stands in for cuBLASLt.
#pragma once

#include "cuda/device/numbers.h"
#include "cuda/plan.h"

namespace jaxcoll::gpu::test {

// Computes the elements `first`, `first + step`, ... of the result.
JAXCOLL_DEVICE inline void plain_gemm(const Product& product, size_t first, size_t step) {
  const GemmShape& shape = product.shape;
  for (size_t at = first; at < shape.m * shape.n; at += step) {
    float sum = 0;
    for (size_t k = 0; k < shape.k; ++k) {
      sum += read_float(shape.a_type, product.a, at / shape.n * shape.k + k) *
             read_float(shape.b_type, product.b, at % shape.n * shape.k + k);
    }
    product.c[at] = sum;
  }
}

}  // namespace jaxcoll::gpu::test
