// Decodes operands into scratch. A panel is kPanel columns of `b`, row after row.
#pragma once

#include "kernels/gemm/isa/support.h"
#include "kernels/simd/primitives.h"

namespace jaxcoll::kernels::JAXCOLL_ISA {

inline constexpr int64_t kTileRows = 6;
// A tile's rows of `a` take turns in steps of this many elements. That makes them one stream, at
// offsets short enough for the instruction cache.
inline constexpr int64_t kTileStep = 8;

// What compact panels hold. They are unscaled, and an 8-bit type is kHalfGain too small in them.
template <DType kType>
inline constexpr DType kCompact = size_of(kType) == 1 ? DType::kF16 : kType;

// `depth` rows of `count` adjacent panels, and where to decode them to. Strides are in bytes.
struct Panels {
  const std::byte* in;
  int64_t row_stride;
  int64_t depth;
  int64_t count;
  std::byte* out;
  int64_t panel_stride;
};

// The gain is a multiplication of its own because a large scale times the gain would overflow.
template <DType kType>
JAXCOLL_INLINE void decode_scaled(const std::byte* in, F32 low, F32 high, void* out) {
  F32 x[2];
  decode<kType>(in, x);
  store(out, x[0] * kGain<kType> * low);
  store(static_cast<float*>(out) + kLanes, x[1] * kGain<kType> * high);
}

// Fills one row of a tile of `height` rows.
template <DType kType>
void decode_row(const std::byte* in, Range depth, Stretches stretches, const float* scales,
                float gain, int64_t height, float* out) {
  const auto place = [&](int64_t i) { return out + (i & -kTileStep) * height + i % kTileStep; };
  in += depth.begin * kSize<kType>;
  int64_t i = 0;
  for (const Stretch& stretch : stretches) {
    const F32 factor = splat(scales[stretch.a_inner] * gain);
    const int64_t end = lesser(stretch.depth.end, depth.end) - depth.begin;
    while (i < end) {
      F32 x[2];
      for (float* to = place(i); i % kTileStep == 0 && i + kPanel <= end; i += kPanel) {
        decode_scaled<kType>(in + i * kSize<kType>, factor, factor, x);
        store(to, x[0]);
        store(to + (kLanes == kTileStep ? kTileStep * height : kLanes), x[1]);
        to += kPanel * height;
      }
      if (i == end) break;
      const int64_t count = lesser(end - i, kPanel - i % kTileStep);
      std::byte padded[kPanel * kSize<kType>] = {};
      __builtin_memcpy(padded, in + i * kSize<kType>, count * kSize<kType>);
      float values[kPanel];
      decode_scaled<kType>(padded, factor, factor, values);
      for (int64_t j = 0; j < count; ++j) *place(i++) = values[j];
    }
  }
}

// Decodes and scales part of `a`, and makes up for the `gain` that the loops leave out of `b`. Rows
// start `stride` apart, and form a tile if that is kTileStep.
inline void decode_rows(const Work& w, Range rows, Range depth, float gain, float* out,
                        int64_t stride) {
  const Stretches stretches = w.a_stretches.over(depth);
  with_type(w.p.a.type, [&]<DType kType>() {
    for (int64_t i = rows.begin; i < rows.end; ++i, out += stride) {
      decode_row<kType>(a_at(w.p, i, 0), depth, stretches, scales_of(w.p.a.scale, i), gain,
                        stride == kTileStep ? rows.size() : 1, out);
    }
  });
}

template <DType kType>
JAXCOLL_INLINE void row_to_f32(const Panels& p, const float* factors, int64_t j, int64_t k) {
  const float* const own = factors + j * kPanel;
  decode_scaled<kType>(p.in + k * p.row_stride + j * kPanel * kSize<kType>, load<F32>(own),
                       load<F32>(own + kLanes),
                       p.out + j * p.panel_stride + k * kPanel * kSize<DType::kF32>);
}

// The rows of a weight are often a power of two apart, and would evict each other if a cache line
// were not used up in one visit.
template <DType kType>
[[gnu::noinline]] void panels_to_f32(const Panels& panels, const float* factors) {
  constexpr int64_t kGroup = kCacheLine / (kPanel * kSize<kType>);
  const Panels p = panels;  // a copy cannot alias the stores
  int64_t j = 0;
  for (; j + kGroup <= p.count; j += kGroup) {
    for (int64_t k = 0; k < p.depth; ++k) {
      JAXCOLL_UNROLL
      for (int64_t g = 0; g < kGroup; ++g) row_to_f32<kType>(p, factors, j + g, k);
    }
  }
  for (; j < p.count; ++j) {
#pragma GCC unroll 4
    for (int64_t k = 0; k < p.depth; ++k) row_to_f32<kType>(p, factors, j, k);
  }
}

template <DType kType>
JAXCOLL_INLINE void to_compact(const std::byte* first, const std::byte* second, std::byte* out) {
  if constexpr (kCompact<kType> == DType::kF16) {
    pair_rows<kType>(first, second, out);
  } else {
    __builtin_memcpy(out, first, kPanel * kSize<kType>);
    __builtin_memcpy(out + kPanel * kSize<kType>, second, kPanel * kSize<kType>);
  }
}

// Goes along two rows at a time, so that it visits each page once and writes whole lines.
template <DType kType>
[[gnu::noinline]] void panels_to_compact(const Panels& panels) {
  constexpr int64_t kIn = kPanel * kSize<kType>;
  constexpr int64_t kOut = kPanel * kSize<kCompact<kType>>;
  constexpr int64_t kRowsAhead = 6;  // a cache set holds eight
  const Panels p = panels;           // a copy cannot alias the stores
  int64_t k = 0;
  if (p.count == 1) {  // as after a transpose
#pragma GCC unroll 4
    for (; k < (p.depth & -2); k += 2) {
      const std::byte* const in = p.in + k * p.row_stride;
      to_compact<kType>(in, in + p.row_stride, p.out + k * kOut);
    }
  }
  for (; k < p.depth; k += 2) {
    const std::byte* first = p.in + k * p.row_stride;
    const std::byte* second = p.in + lesser(k + 1, p.depth - 1) * p.row_stride;
    std::byte* out = p.out + k * kOut;
    int64_t left = p.count;
    for (; left >= 4; left -= 4) {
      prefetch(first, kRowsAhead * p.row_stride);
      prefetch(second, kRowsAhead * p.row_stride);
      JAXCOLL_UNROLL
      for (int j = 0; j < 4; ++j) {
        to_compact<kType>(first + j * kIn, second + j * kIn, out);
        out += p.panel_stride;
      }
      first += 4 * kIn;
      second += 4 * kIn;
    }
    for (int64_t j = 0; j < left; ++j) {
      to_compact<kType>(first + j * kIn, second + j * kIn, out + j * p.panel_stride);
    }
  }
}

// Transposes 16 bytes from each of a panel's rows. Each round of zips rotates the bits of an
// element's index by one, until the row's bits are the lowest.
template <int64_t kBytes>
JAXCOLL_INLINE void transpose_block(const std::byte* const* rows, int64_t offset, std::byte* out) {
  constexpr int kRows = kBytes == 4 ? 4 : 8;
  constexpr int kGroups = 8 / kRows;
  JAXCOLL_UNROLL
  for (int64_t group = 0; group < kGroups; ++group) {
    U32 x[kRows];
    JAXCOLL_UNROLL
    for (int i = 0; i < kRows; ++i) x[i] = load_blocks(rows + group * kLanes + i, kRows, offset);
    JAXCOLL_UNROLL
    for (int round = 0; round < (kRows == 4 ? 2 : 3); ++round) {
      U32 y[kRows];
      JAXCOLL_UNROLL
      for (int64_t i = 0; i < kRows / 2; ++i)
        zip<kBytes>(x[i], x[i + kRows / 2], y[2 * i], y[2 * i + 1]);
      JAXCOLL_UNROLL
      for (int i = 0; i < kRows; ++i) x[i] = y[i];
    }
    JAXCOLL_UNROLL
    for (int64_t i = 0; i < kRows; ++i) {
      store(out + (i * kGroups + group) * kVectorBytes, kBytes == 1 ? zip_blocks(x[i]) : x[i]);
    }
  }
}

// Transposing before decoding moves up to four times fewer bytes. Spare columns repeat the last.
template <int64_t kBytes>
[[gnu::noinline]] void transpose(const std::byte* in, int64_t stride, int64_t columns,
                                 int64_t depth, std::byte* out) {
  const std::byte* rows[kPanel];
  for (int64_t j = 0; j < kPanel; ++j) rows[j] = in + lesser(j, columns - 1) * stride;
  const int64_t length = depth * kBytes;
  if (length < 16) {
    for (int64_t at = 0; at < length; at += kBytes) {
      for (int64_t j = 0; j < kPanel; ++j) {
        __builtin_memcpy(out + at * kPanel + j * kBytes, rows[j] + at, kBytes);
      }
    }
    return;
  }
  for (int64_t next = 0; next < length; next += 16) {
    const int64_t at = lesser(next, length - 16);
    transpose_block<kBytes>(rows, at, out + at * kPanel);
  }
}

}  // namespace jaxcoll::kernels::JAXCOLL_ISA
