// The inner loops, which are compiled once for each vector path, as the drivers see them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/dtype.h"

namespace jaxcoll::kernels {

inline constexpr int64_t kCacheLine = 64;
inline constexpr int64_t kTileRows = 6;
inline constexpr int64_t kMaxDepth = 512;  // of a packed block
inline constexpr int64_t kPackedStride = kMaxDepth + 16;
inline constexpr int64_t kMaxPanel = 16;  // no path's panels are wider

// A stretch of K over which an operand's scales do not change. It starts where the last one ends.
struct Run {
  int64_t end;
  int64_t inner;  // the value of Scale::inner
};

// Cache lines to fetch while the arithmetic runs. They need not lie inside an operand.
struct Prefetch {
  uintptr_t base = 0;
  const int64_t* offsets = nullptr;
  int64_t count = 0;
  int64_t share = 0;  // at most this many for each panel
};

// A run of a block of `b`, with a factor for each column.
struct Segment {
  int64_t depth;
  const float* factors;
};

// c (+)= a @ b for up to kTileRows rows of decoded `a` and a block of panels. A panel is
// depth x Path::panel. Those of f32 are already scaled; those of f16 have their sums scaled.
struct Tiles {
  const float* a;  // rows are kPackedStride apart
  const std::byte* panels;
  int64_t panel_stride;  // in bytes
  int64_t panel_count;
  int64_t first_factor;
  const Segment* segments;
  int64_t segment_count;
  float* c;
  int64_t c_stride;
  bool accumulate;
  Prefetch ahead;
};

// sums += (a @ b) * factors, for a few rows of a (k, n) weight that is decoded in registers.
struct Strips {
  const float* a;
  int64_t a_stride;
  const std::byte* b;
  int64_t b_stride;  // in bytes
  int64_t depth;
  int64_t count;         // of adjacent strips, each strip_vectors(rows) wide
  const float* factors;  // one for each column
  float* sums;
  int64_t sums_stride;
  int64_t ahead;  // bytes from each load to the line that it prefetches
};

// c (+)= a @ (b * scale).T over [begin, end of the last run), for an (n, k) weight that is decoded
// in registers. `a` and `b` point to k = 0, and no run ends before kMaxPanel.
struct Dots {
  const float* a;
  int64_t a_stride;
  const std::byte* b;
  int64_t b_stride;  // in bytes
  int64_t columns;
  int64_t begin;
  const Run* runs;
  int64_t run_count;
  const float* scales;
  const int64_t* outer;  // as in Scale
  float* c;
  int64_t c_stride;
  bool accumulate;
  int64_t ahead;  // bytes from each load to the line that it prefetches
};

// `depth` rows of `count` adjacent panels, and where to decode them to. Strides are in bytes.
struct Panels {
  const std::byte* in;
  int64_t row_stride;
  int64_t depth;
  int64_t count;
  std::byte* out;
  int64_t panel_stride;
};

// Narrow tiles need more columns to have enough independent sums.
constexpr int strip_vectors(int64_t rows) { return rows == 1 ? 8 : rows == 2 ? 4 : 2; }

// The loops that read one operand type.
struct Decoder {
  // `to_f16`, `strips` and `dots` give values that are too small by this power of two.
  float gain;
  // out[i] = in[begin + i] * scales[inner of its run], up to the end of the last run.
  void (*row)(const std::byte* in, int64_t begin, const Run* runs, int64_t run_count,
              const float* scales, float* out);
  // Fills rows of panels with scaled f32. There is a factor for each column.
  void (*to_f32)(const Panels& panels, const float* factors);
  // Fills rows of panels with unscaled f16. Null except for the 8-bit floats.
  void (*to_f16)(const Panels& panels);
  // Turns up to a panel's worth of an (n, k) weight's rows into a dense, undecoded panel.
  void (*transpose)(const std::byte* in, int64_t stride, int64_t columns, int64_t depth,
                    std::byte* out);
  void (*strips[kTileRows])(const Strips&);  // by rows - 1
  void (*dots[kTileRows])(const Dots&);      // by rows - 1
};

struct Fold {
  const std::byte* const* parts;
  size_t part_count;
  size_t count;
  std::byte* out;
};

struct Path {
  int64_t lanes;
  int64_t panel;
  const Decoder& (*decoder)(DType type);
  void (*f32_tiles[kTileRows])(const Tiles&);  // by rows - 1
  void (*f16_tiles[kTileRows])(const Tiles&);
  // Multiplies by `gain`. False if a finite value other than zero is outside 2^-60 to 2^60.
  bool (*amplify)(float* values, int64_t count, float gain);
  void (*reduce)(const Fold& fold, DType type, ReduceOp op);
  void (*finish)(const Fold& fold, DType type, float divisor, const float* bias, float scale);
};

namespace avx2 {
extern const Path kPath;
}
namespace portable {
extern const Path kPath;
}

const Path& current_path();

}  // namespace jaxcoll::kernels
