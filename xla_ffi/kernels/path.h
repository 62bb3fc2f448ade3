// The inner loops, which are compiled once for each vector path, as the drivers see them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/dtype.h"

namespace jaxcoll::kernels {

inline constexpr int64_t kCacheLine = 64;
inline constexpr int64_t kTileRows = 6;
inline constexpr int64_t kMaxPanel = 16;       // no path's panels are wider
inline constexpr int64_t kMaxDepth = 512;      // of Tiles
inline constexpr int64_t kMaxDotDepth = 4096;  // of Dots
// A tile's rows of `a` take turns in steps of this many elements. That makes them one stream, at
// offsets short enough for the instruction cache.
inline constexpr int64_t kTileStep = 8;

// A stretch of K over which an operand's scales do not change. It starts where the last one ends.
struct Run {
  int64_t end;
  int64_t inner;  // the value of Scale::inner
};

// Stretches of memory to fetch while the arithmetic runs. They need not lie inside an operand.
struct Prefetch {
  uintptr_t base = 0;
  const int64_t* offsets = nullptr;
  int64_t count = 0;
  int64_t lines = 0;  // in each: 1, 2 or 4
};

// A run of a block of `b`, with a factor for each column.
struct Segment {
  int64_t depth;
  const float* factors;
};

// sums += a @ b for up to kTileRows rows of decoded `a` and a block of panels. A panel is
// depth x Path::panel. Each segment's products are multiplied by its factors, unless panels are
// f32.
struct Tiles {
  const float* a;
  const std::byte* panels;
  int64_t panel_stride;  // in bytes
  int64_t panel_count;
  const Segment* segments;
  int64_t segment_count;
  float* sums;    // by panel, row and column
  bool is_first;  // along K: the sums are not read
  float* c;       // gets the results of the first `final_panels`, instead of `sums`
  int64_t c_stride;
  int64_t final_panels;
  Prefetch ahead;  // loses the lines that were fetched
};

// sums += (a @ b) * factors, for a few rows of a (k, n) weight that is decoded as it is read.
struct Strips {
  const float* a;
  int64_t a_stride;
  const std::byte* b;
  int64_t b_stride;  // in bytes
  int64_t depth;
  int64_t count;         // of adjacent strips, each strip_vectors() wide
  const float* factors;  // one for each column
  float* sums;           // by strip, row and column
  int64_t sums_stride;   // between strips
  float* partial;        // for 8-bit strips: as many zeros as there are sums, before and after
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
constexpr int strip_vectors(int64_t element_size, int64_t rows) {
  return element_size == 1 || rows == 1 ? 8 : rows == 2 ? 4 : 2;
}

// For these numbers of rows, an 8-bit (k, n) weight is multiplied in slabs.
inline constexpr int64_t kMinSlabRows = 3;
inline constexpr int64_t kMaxSlabRows = 2 * kTileRows;
inline constexpr int64_t kMaxSlabDepth = 64;

// One loop for each number of rows.
template <class Work>
struct ByRows {
  void (*loops[kTileRows])(Work);  // by rows - 1
};

// The loops that read one operand type. Some see values that are too small by a power of two, their
// gain, which the caller multiplies into `a`.
struct Decoder {
  // out[i] = in[begin + i] * scales[inner of its run], up to the end of the last run.
  void (*row)(const std::byte* in, int64_t begin, const Run* runs, int64_t run_count,
              const float* scales, float* out);
  // Turns up to a panel's width of an (n, k) weight's rows into a dense, undecoded panel.
  void (*transpose)(const std::byte* in, int64_t stride, int64_t columns, int64_t depth,
                    std::byte* out);
  // Fills panels with scaled f32. There is a factor for each column.
  void (*to_f32)(const Panels& panels, const float* factors);

  // Compact panels are unscaled, and hold f16 for an 8-bit type and else the type itself.
  float compact_gain;
  void (*to_compact)(const Panels& panels);
  ByRows<Tiles&> compact_tiles;

  float streamed_gain;
  ByRows<const Strips&> strips;
  ByRows<const Dots&> dots;
  // Takes the place of `strips` for an 8-bit type from kMinSlabRows on, and has compact_gain.
  void (*slab)(const Strips& work, int64_t rows);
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
  ByRows<Tiles&> f32_tiles;
  // Multiplies by `gain`, and may overwrite the rest of the last vector. False if a finite value
  // other than zero is outside 2^-60 to 2^60: a sum that lacks its scale could then leave f32's
  // range.
  bool (*amplify)(float* values, int64_t count, float gain);
  // Copies a row of `a`, rounded up to a step, to its place in a tile of `rows`.
  void (*deal)(const float* values, int64_t count, int64_t rows, float* out);
  void (*reduce)(const Fold& fold, DType type, ReduceOp op);
  void (*finish)(const Fold& fold, DType type, float divisor, const float* bias, float scale);
};

namespace avx2 {
extern const Path kPath;
}
namespace portable {
extern const Path kPath;
}

struct WordLoops;

// All the loops that one vector path uses.
struct Isa {
  const char* name;
  const Path* path;
  // These take the GEMMs that suit them. See words.h.
  const WordLoops* singles = nullptr;
  const WordLoops* pairs = nullptr;
};

const Isa& current_isa();

}  // namespace jaxcoll::kernels
