// One cache-sized block of `b` at a time, laid out as panels for the tile loops.
#pragma once

#include <span>

#include "kernels/gemm_blocks.h"

namespace jaxcoll::kernels {

class PackedWeight {
 public:
  // Blocks are at most `depth` by `width`, and lie within `all_columns`.
  PackedWeight(const Path& path, const Gemm& problem, Range all_columns, int64_t depth,
               int64_t width);

  // `runs` cuts its depth. Panels are either compact (see Decoder) or scaled f32. The result has
  // the fields that describe `b`, valid until the next call.
  Tiles pack(const WeightBlock& block, std::span<const Run> runs, bool compact);

 private:
  std::span<const Segment> make_segments(Range depth, Range columns, std::span<const Run> runs);
  void stage(const std::byte* in, int64_t columns, int64_t depth, std::byte* out) const;
  void decode_scaled(const Panels& panels, std::span<const Segment> segments,
                     int64_t first_factor) const;

  const Path& path_;
  const Gemm& problem_;
  const Decoder& decoder_;
  const int64_t size_;    // of an element
  const int64_t stride_;  // of the rows as stored, in bytes
  const ColumnFactors column_factors_;
  Scratch<std::byte> panels_;
  Scratch<std::byte> staged_;
  Scratch<std::byte> copied_rows_;
  Scratch<float> factors_;
  Scratch<Segment> segments_;
  Segment unsegmented_ = {};
};

}  // namespace jaxcoll::kernels
