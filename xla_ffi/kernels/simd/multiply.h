// The three multiply loops. Each keeps a tile of sums in registers, and computes an element in
// the same order wherever in the tile it falls, so results do not depend on how work is split.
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
    for (int v = 0; v < kCount; ++v) sums[i][first + v] = mul_add(x, b[v], sums[i][first + v]);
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
  const uintptr_t base = t.ahead.base;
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
        if (line != last_line) prefetch(base + *line++);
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
    for (; line != last_line; ++line) prefetch(base + *line);
  }
}

template <DType kType, int kRows>
void multiply_strips(const Strips& work) {
  constexpr int kWidth = strip_vectors(kRows);
  constexpr int kStep = kWidth < 4 ? kWidth : 4;
  constexpr int64_t kBytes = kWidth * kLanes * kSize<kType>;
  const Strips s = work;  // a copy cannot alias the stores
  for (int64_t strip = 0; strip < s.count; ++strip) {
    F32 sums[kRows][kWidth];
    clear(sums);
    for (int64_t k = 0; k < s.depth; ++k) {
      const std::byte* row = s.b + strip * kBytes + k * s.b_stride;
      JAXCOLL_UNROLL
      for (int64_t at = 0; at < kBytes; at += kCacheLine) prefetch(row, s.ahead + at);
      JAXCOLL_UNROLL
      for (int v = 0; v < kWidth; v += kStep) {
        F32 b[kStep];
        decode<kType>(row + v * kLanes * kSize<kType>, b);
        add_outer(s.a + k, s.a_stride, b, v, sums);
      }
    }
    JAXCOLL_UNROLL
    for (int v = 0; v < kWidth; ++v) {
      const int64_t column = (strip * kWidth + v) * kLanes;
      const F32 factor = load<F32>(s.factors + column);
      JAXCOLL_UNROLL
      for (int i = 0; i < kRows; ++i) {
        float* out = s.sums + i * s.sums_stride + column;
        store(out, mul_add(sums[i][v], factor, load<F32>(out)));
      }
    }
  }
}

// Adds kCount vectors along K, from k on, of every dot product; only the lanes in `keep` if given.
template <DType kType, int kCount, int kRows, int kColumns>
JAXCOLL_INLINE void dot_step(const float* a, int64_t a_stride,
                             const std::byte* const (&columns)[kColumns], int64_t k,
                             const int32_t* keep, F32 (&sums)[kRows][kColumns]) {
  JAXCOLL_UNROLL
  for (int j = 0; j < kColumns; ++j) {
    F32 b[kCount];
    decode<kType>(columns[j] + k * kSize<kType>, b);
    JAXCOLL_UNROLL
    for (int v = 0; v < kCount; ++v) {
      const S32 mask = keep ? load<S32>(keep + v * kLanes) : ~S32{};
      JAXCOLL_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const S32 x = load<S32>(a + i * a_stride + k + v * kLanes);
        sums[i][j] = mul_add(F32(x & mask), F32(S32(b[v]) & mask), sums[i][j]);
      }
    }
  }
}

template <DType kType, int kRows, int kColumns>
JAXCOLL_INLINE void dot_run(const Dots& d, const std::byte* const (&columns)[kColumns], int64_t k,
                            int64_t end, F32 (&sums)[kRows][kColumns]) {
  static constexpr int32_t kKeep[2 * kMaxPanel] = {0,  0,  0,  0,  0,  0,  0,  0,  0,  0,  0,
                                                   0,  0,  0,  0,  0,  -1, -1, -1, -1, -1, -1,
                                                   -1, -1, -1, -1, -1, -1, -1, -1, -1, -1};
  constexpr int kStep = kRows <= 4 ? 4 : 2;
  for (; k + kStep * kLanes <= end; k += kStep * kLanes) {
    JAXCOLL_UNROLL
    for (int j = 0; j < kColumns; ++j) {
      JAXCOLL_UNROLL
      for (int64_t at = 0; at < kStep * kLanes * kSize<kType>; at += kCacheLine) {
        prefetch(columns[j], k * kSize<kType> + d.ahead + at);
      }
    }
    dot_step<kType, kStep>(d.a, d.a_stride, columns, k, nullptr, sums);
  }
  // The last step reaches back rather than past the end. Both sides are masked: 0 * inf is NaN.
  while (k < end) {
    const int64_t fresh = lesser(end - k, kPanel);
    k += fresh;
    dot_step<kType, 2>(d.a, d.a_stride, columns, k - kPanel, kKeep + kMaxPanel - kPanel + fresh,
                       sums);
  }
}

template <DType kType, int kRows>
void multiply_dots(const Dots& work) {
  constexpr int kColumns = kRows <= 2 ? 4 : kRows == 3 ? 3 : 2;
  const Dots d = work;  // a copy cannot alias the stores
  for (int64_t first = 0; first < d.columns; first += kColumns) {
    const std::byte* columns[kColumns];
    const float* scales[kColumns];
    JAXCOLL_UNROLL
    for (int j = 0; j < kColumns; ++j) {
      const int64_t column = lesser(first + j, d.columns - 1);
      columns[j] = d.b + column * d.b_stride;
      scales[j] = d.outer ? d.scales + d.outer[column] : d.scales;
    }

    F32 totals[kRows][kColumns];
    clear(totals);
    int64_t k = d.begin;
    for (const Run* run = d.runs; run != d.runs + d.run_count; k = run++->end) {
      F32 sums[kRows][kColumns];
      clear(sums);
      dot_run<kType>(d, columns, k, run->end, sums);
      JAXCOLL_UNROLL
      for (int j = 0; j < kColumns; ++j) {
        const F32 factor = splat(scales[j][run->inner]);
        JAXCOLL_UNROLL
        for (int i = 0; i < kRows; ++i) totals[i][j] = mul_add(sums[i][j], factor, totals[i][j]);
      }
    }

    for (int64_t j = 0; j < lesser(kColumns, d.columns - first); ++j) {
      for (int i = 0; i < kRows; ++i) {
        float& out = d.c[i * d.c_stride + first + j];
        out = sum_lanes(totals[i][j]) + (d.accumulate ? out : 0);
      }
    }
  }
}

}  // namespace jaxcoll::kernels::JAXCOLL_PATH
