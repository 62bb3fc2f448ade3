// AVX-512 itself. The tests put a plain C++ twin in this file's place.
#pragma once

// GCC 12 warns about the operands that its own intrinsics leave undefined.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "kernels/simd/vector.h"

namespace jaxcoll::kernels::JAXCOLL_ISA {

// With intrinsics for these, GCC moves the sums between registers until it has to spill.
JAXCOLL_INLINE void add_products(F32& sum, __m512i x, __m512i y) {
  asm volatile("vfmadd231ps %1, %2, %0" : "+v"(sum) : "v"(x), "v"(y));
}

JAXCOLL_INLINE void add_products_of_pairs(F32& sum, __m512i x, __m512i y) {
  asm volatile("vdpbf16ps %1, %2, %0" : "+v"(sum) : "v"(x), "v"(y));
}

JAXCOLL_INLINE void add_products_of_quads(S32& sum, __m512i unsigned_x, __m512i y) {
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_x), "v"(y));
}

}  // namespace jaxcoll::kernels::JAXCOLL_ISA
