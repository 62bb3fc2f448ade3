// The loops that multiply one or two tiles of rows by a slab: a few rows of an 8-bit (k, n) weight.
//
// Strips of the slab pass through the L1 cache as f16. While the tiles multiply one strip, the
// vector units that they leave idle decode the next.
#pragma once

#include "kernels/gemm/isa/simd/strips.h"

namespace jaxcoll::kernels::JAXCOLL_ISA {

inline constexpr int64_t kMinSlabRows = 3;  // of `a`
inline constexpr int64_t kMaxSlabRows = 2 * kTileRows;
inline constexpr int64_t kMaxSlabDepth = 64;

// Copies a row of `a`, rounded up to a step, to its place in a tile of `rows`.
inline void deal(const float* values, int64_t count, int64_t rows, float* out) {
  for (int64_t k = 0; k < count; k += kTileStep) {
    for (int64_t i = 0; i < kTileStep; i += kLanes) {
      store(out + k * rows + i, load<F32>(values + k + i));
    }
  }
}

template <DType kType>
class Slab {
 public:
  [[gnu::noinline]] static void multiply(const Strips& work, int64_t rows) {
    const Strips s = work;  // a copy cannot alias the stores
    const int tiles = rows > kTileRows ? 2 : 1;
    const int64_t first[] = {0, rows / tiles, rows};
    alignas(kCacheLine) float a[2][kTileRows * kMaxSlabDepth];
    Loop loops[2];
    for (int t = 0; t < tiles; ++t) {
      const int64_t height = first[t + 1] - first[t];
      loops[t] = kLoops[tiles - 1][height - kMinSlabRows];
      for (int64_t i = 0; i < height; ++i) {
        deal(s.a + (first[t] + i) * s.a_stride, s.depth, height, a[t] + i * kTileStep);
      }
    }

    alignas(kCacheLine) std::byte staged[2][kMaxSlabDepth * kRowBytes];
    Refill refill = start(s, 0, staged[0]);
    for (int64_t strip = 0; strip < s.count; ++strip) {
      const std::byte* const b = staged[strip % 2];
      // No tile has decoded the first strip, or the rows after the last whole step.
      while (refill.out != b + s.depth * kRowBytes) {
        refill.decode_half(0);
        refill.decode_half(1);
      }
      // The last strip is decoded twice, which costs less than a test in each step.
      refill = start(s, lesser(strip + 1, s.count - 1), staged[(strip + 1) % 2]);
      for (int t = 0; t < tiles; ++t) {
        loops[t](a[t], b, s.depth, s.factors + strip * kColumns,
                 s.sums + strip * s.sums_stride + first[t] * kColumns, refill);
      }
    }
  }

 private:
  static constexpr int kPanels = 4;  // in a strip
  static constexpr int64_t kColumns = kPanels * kPanel;
  static constexpr int64_t kRowBytes = kColumns * kSize<DType::kF16>;
  static constexpr int64_t kStripsAhead = 2;
  static_assert(kColumns == strip_vectors(1, kMinSlabRows) * kLanes);

  // How far the decoding of a strip has got.
  struct Refill {
    const std::byte* in;
    int64_t stride;
    int64_t ahead;  // bytes from each row to the line that it prefetches
    std::byte* out;

    JAXCOLL_INLINE void decode_half(int64_t half) {
      stash<kType>(in + half * kColumns / 2, out + half * kRowBytes / 2);
      if (half == 0) return;
      prefetch(in, ahead);
      in += stride;
      out += kRowBytes;
    }
  };

  JAXCOLL_INLINE static Refill start(const Strips& s, int64_t strip, std::byte* out) {
    const int64_t to_next_slab = s.depth * s.b_stride - s.count * kColumns;
    const int64_t wrap = strip + kStripsAhead < s.count ? 0 : to_next_slab;
    return {s.b + strip * kColumns, s.b_stride, kStripsAhead * kColumns + wrap, out};
  }

  template <int kRows>
  JAXCOLL_INLINE static void add_row(const float* a, const std::byte* row, int64_t panel,
                                     F32 (&sums)[kRows][2]) {
    F32 b[2];
    decode_paired(row + panel / 2 * kRowBytes / 2, panel % 2, b);
    add_outer(a, kTileStep, b, 0, sums);
  }

  // One of kTiles, which share the refill evenly.
  template <int kRows, int kTiles>
  static void multiply_tile(const float* tile, const std::byte* strip, int64_t depth,
                            const float* factors, float* out, Refill& shared) {
    constexpr int kRowsForHalf = kTiles * kPanels / 2;
    Refill refill = shared;  // a copy cannot alias the stores
    for (int64_t panel = 0; panel < kPanels; ++panel, out += kPanel, factors += kPanel) {
      JAXCOLL_UNROLL
      for (int i = 0; i < kRows; ++i) prefetch(out + i * kColumns, 0);
      F32 sums[kRows][2];
      clear(sums);
      const float* a = tile;
      const std::byte* b = strip;
      for (const std::byte* const end = b + (depth & -kTileStep) * kRowBytes; b != end;) {
        JAXCOLL_UNROLL
        for (int k = 0; k < kTileStep; ++k) {
          add_row(a + k, b + k * kRowBytes, panel, sums);
          if (k % kRowsForHalf == 0) refill.decode_half(k / kRowsForHalf % 2);
        }
        a += kRows * kTileStep;
        b += kTileStep * kRowBytes;
      }
      for (int64_t k = 0; k < (depth & (kTileStep - 1)); ++k) {
        add_row(a + k, b + k * kRowBytes, panel, sums);
      }
      JAXCOLL_UNROLL
      for (int v = 0; v < 2; ++v) {
        const F32 factor = load<F32>(factors + v * kLanes);
        JAXCOLL_UNROLL
        for (int i = 0; i < kRows; ++i) {
          float* const at = out + i * kColumns + v * kLanes;
          store(at, mul_add(sums[i][v], factor, load<F32>(at)));
        }
      }
    }
    shared = refill;
  }

  using Loop = decltype(&multiply_tile<kMinSlabRows, 1>);
  static_assert(kMinSlabRows == 3 && kTileRows == 6);
  static constexpr Loop kLoops[2][4] = {
      {multiply_tile<3, 1>, multiply_tile<4, 1>, multiply_tile<5, 1>, multiply_tile<6, 1>},
      {multiply_tile<3, 2>, multiply_tile<4, 2>, multiply_tile<5, 2>, multiply_tile<6, 2>}};
};

}  // namespace jaxcoll::kernels::JAXCOLL_ISA
