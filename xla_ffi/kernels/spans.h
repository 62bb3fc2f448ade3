// The stretches of K whose sums the AVX-512 GEMMs scale.
#pragma once

#include <vector>

#include "kernels/gemm_common.h"

namespace jaxcoll::kernels {

// Neither operand's scales change within one.
struct Span {
  Range depth;
  int64_t a_inner;  // as in Scale
  int64_t b_inner;
};

// Also cuts at each multiple of `max_depth`.
std::vector<Span> cut_spans(const Gemm& problem, int64_t max_depth);

// Whether the spans start at multiples of `unit`, and scaling their sums is safe and worth it.
bool can_scale_spans(const Gemm& problem, std::span<const Span> spans, int64_t unit);

// Decodes rows of `a` over adjacent spans, and lists their scales by span and row.
void decode_spans(const WordLoops& loops, const Gemm& problem, Range rows,
                  std::span<const Span> spans, uint32_t* words, int64_t stride, float* factors);

}  // namespace jaxcoll::kernels
