// The multiply loop over packed operands. Like those in stream.h, it computes an element in the
// same order wherever in a tile it falls, so results do not depend on how the work is split.
#pragma once

#include "kernels/path.h"
#include "kernels/simd/primitives.h"

namespace jaxcoll::kernels::JAXCOLL_PATH {

// sums[i][first + v] += a[i * a_stride] * b[v]
template <int kRows, int kWidth, int kCount>
JAXCOLL_INLINE void add_outer(const float* a, int64_t a_stride, const F32 (&b)[kCount], int first,
                              F32 (&sums)[kRows][kWidth]) {
  JAXCOLL_UNROLL
  for (int i = 0; i < kRows; ++i) {
    const F32 x = splat(a[i * a_stride]);
    JAXCOLL_UNROLL
    for (int v = 0; v < kCount; ++v) accumulate(sums[i][first + v], x, b[v]);
  }
}

template <int kRows, int kWidth>
JAXCOLL_INLINE void clear(F32 (&sums)[kRows][kWidth]) {
  JAXCOLL_UNROLL
  for (int i = 0; i < kRows; ++i) {
    JAXCOLL_UNROLL
    for (int v = 0; v < kWidth; ++v) sums[i][v] = F32{};
  }
}

template <DType kType, int kRows>
JAXCOLL_INLINE void tile_step(const float* a, const std::byte* panel, F32 (&sums)[kRows][2]) {
  F32 b[2];
  decode<kType>(panel, b);
  add_outer(a, kPackedStride, b, 0, sums);
}

template <DType kType, int kRows>
JAXCOLL_INLINE void store_tile(const F32 (&sums)[kRows][2], const float* factors, bool accumulate,
                               float* c, int64_t c_stride) {
  F32 factor[2] = {splat(1), splat(1)};
  if constexpr (kType != DType::kF32)
    decode<DType::kF32>(reinterpret_cast<const std::byte*>(factors), factor);
  JAXCOLL_UNROLL
  for (int i = 0; i < kRows; ++i, c += c_stride) {
    JAXCOLL_UNROLL
    for (int v = 0; v < 2; ++v) {
      const F32 old = accumulate ? load<F32>(c + v * kLanes) : F32{};
      store(c + v * kLanes,
            kType == DType::kF32 ? sums[i][v] + old : mul_add(sums[i][v], factor[v], old));
    }
  }
}

template <DType kType, int kRows>
void multiply_tiles(const Tiles& t) {
  constexpr int64_t kRowBytes = kPanel * kSize<kType>;
  const auto fetch = [base = t.ahead.base](int64_t offset) {
    prefetch(base + offset);
    prefetch(base + offset + kCacheLine);
  };
  const int64_t* line = t.ahead.offsets;
  for (int64_t j = 0; j < t.panel_count; ++j) {
    float* const c = t.c + j * kPanel;
    JAXCOLL_UNROLL
    for (int i = 0; i < kRows; ++i) {
      if (j == 0) prefetch(c + i * t.c_stride, 0);
      prefetch(c + i * t.c_stride, kPanel * sizeof(float) - 1);
    }
    const float* a = t.a;
    const std::byte* panel = t.panels + j * t.panel_stride;
    const int64_t* const last_line =
        t.ahead.offsets + lesser(t.ahead.count, (j + 1) * t.ahead.share);
    for (int64_t s = 0; s < t.segment_count; ++s) {
      const Segment& segment = t.segments[s];
      const float* const end = a + segment.depth;
      F32 sums[kRows][2];
      clear(sums);
      for (const float* whole = end - segment.depth % 4; a != whole;
           a += 4, panel += 4 * kRowBytes) {
        if (line != last_line) fetch(*line++);
        JAXCOLL_UNROLL
        for (int k = 0; k < 4; ++k) tile_step<kType>(a + k, panel + k * kRowBytes, sums);
      }
      for (; a != end; ++a, panel += kRowBytes) tile_step<kType>(a, panel, sums);
      const float* factors =
          kType == DType::kF32 ? nullptr : segment.factors + t.first_factor + j * kPanel;
      if (t.accumulate || s > 0) {
        store_tile<kType>(sums, factors, true, c, t.c_stride);
      } else {
        store_tile<kType>(sums, factors, false, c, t.c_stride);
      }
    }
    for (; line != last_line; ++line) fetch(*line);
  }
}

}  // namespace jaxcoll::kernels::JAXCOLL_PATH
