#include "kernels/spans.h"

#include <cmath>

#include "kernels/words.h"

namespace jaxcoll::kernels {
namespace {

// A sum of 8-bit products is zero or within 2^-32 to 2^64, so such a factor leaves it in range.
bool is_moderate(float scale) {
  return scale == 0 || (std::fabs(scale) >= 0x1p-60f && std::fabs(scale) <= 0x1p60f);
}

}  // namespace

std::vector<Span> cut_spans(const Gemm& p, int64_t max_depth) {
  const int64_t* const a = p.a.scale.values ? p.a.scale.inner : nullptr;
  const int64_t* const b = p.b.scale.values ? p.b.scale.inner : nullptr;
  std::vector<Span> spans;
  for (int64_t k = 0; k < p.k; k = spans.back().depth.end) {
    Span span = {{k, std::min(round_up(k + 1, max_depth), p.k)}, a ? a[k] : 0, b ? b[k] : 0};
    for (const int64_t* inner : {a, b}) {
      if (!inner) continue;
      const auto differs = [&](int64_t value) { return value != inner[k]; };
      span.depth.end = std::find_if(inner + k, inner + span.depth.end, differs) - inner;
    }
    spans.push_back(span);
  }
  return spans;
}

bool can_scale_spans(const Gemm& p, std::span<const Span> spans, int64_t unit) {
  constexpr int64_t kMinMeanDepth = 16;  // below which scaling the operands is faster
  if (!p.a.scale.values && !p.b.scale.values) return true;
  if (element_size(p.a) != 1 || element_size(p.b) != 1) return false;
  if (std::ssize(spans) > ceil_div(p.k, kMinMeanDepth)) return false;
  const int64_t rows = !p.a.scale.values ? 0 : p.a.scale.outer ? p.m : 1;
  const Span* last = nullptr;
  for (const Span& span : spans) {
    if (span.depth.begin % unit != 0) return false;
    if (last && last->a_inner == span.a_inner) continue;
    for (int64_t i = 0; i < rows; ++i) {
      if (!is_moderate(scales_of(p.a.scale, i)[span.a_inner])) return false;
    }
    last = &span;
  }
  return true;
}

void decode_spans(const WordLoops& loops, const Gemm& p, Range rows, std::span<const Span> spans,
                  uint32_t* words, int64_t stride, float* factors) {
  const WordDecoder& decoder = *loops.decoder(p.a.type);
  const Range depth = {spans.front().depth.begin, spans.back().depth.end};
  for (int64_t i = 0; i < rows.size(); ++i) {
    const int64_t row = rows.begin + i;
    decoder.row(bytes(p.a) + (row * p.k + depth.begin) * element_size(p.a), depth.size(),
                words + i * stride);
    for (int64_t s = 0; s < std::ssize(spans); ++s) {
      factors[s * rows.size() + i] = scales_of(p.a.scale, row)[spans[s].a_inner];
    }
  }
}

}  // namespace jaxcoll::kernels
