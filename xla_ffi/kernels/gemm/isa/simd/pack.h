// Decodes and scales operands into f32 scratch.
#pragma once

#include "kernels/path.h"
#include "kernels/simd/primitives.h"

namespace jaxcoll::kernels::JAXCOLL_PATH {

// The gain is a multiplication of its own because a large scale times the gain would overflow.
template <DType kType>
JAXCOLL_INLINE void decode_scaled(const std::byte* in, F32 low, F32 high, void* out) {
  F32 x[2];
  decode<kType>(in, x);
  store(out, x[0] * kGain<kType> * low);
  store(static_cast<float*>(out) + kLanes, x[1] * kGain<kType> * high);
}

template <DType kType>
void decode_row(const std::byte* in, int64_t begin, const Run* runs, int64_t run_count,
                const float* scales, float* out) {
  int64_t k = begin;
  for (const Run* run = runs; run != runs + run_count; ++run) {
    const F32 factor = splat(scales[run->inner]);
    const int64_t end = run->end;
    for (; k + kPanel <= end; k += kPanel) {
      decode_scaled<kType>(in + k * kSize<kType>, factor, factor, out + (k - begin));
    }
    if (k == end) continue;
    std::byte padded[kPanel * kSize<kType>] = {};
    float values[kPanel];
    __builtin_memcpy(padded, in + k * kSize<kType>, (end - k) * kSize<kType>);
    decode_scaled<kType>(padded, factor, factor, values);
    __builtin_memcpy(out + (k - begin), values, (end - k) * sizeof(float));
    k = end;
  }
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
void panels_to_f32(const Panels& panels, const float* factors) {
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
void panels_to_compact(const Panels& panels) {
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
void transpose(const std::byte* in, int64_t stride, int64_t columns, int64_t depth,
               std::byte* out) {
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

inline void deal(const float* values, int64_t count, int64_t rows, float* out) {
  for (int64_t k = 0; k < count; k += kTileStep) {
    for (int64_t i = 0; i < kTileStep; i += kLanes) {
      store(out + k * rows + i, load<F32>(values + k + i));
    }
  }
}

inline bool amplify(float* values, int64_t count, float gain) {
  for (int64_t i = count; i % kLanes != 0; ++i) values[i] = 0;
  S32 extreme = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    const F32 x = load<F32>(values + i);
    const S32 magnitude = S32(x) & 0x7fffffff;
    extreme |= (magnitude > 0) & (magnitude < ((127 - 60) << 23));
    extreme |= (magnitude > ((127 + 60) << 23)) & (magnitude < 0x7f800000);
    store(values + i, x * gain);
  }
  return sum_lanes(__builtin_convertvector(extreme, F32)) == 0;
}

}  // namespace jaxcoll::kernels::JAXCOLL_PATH
