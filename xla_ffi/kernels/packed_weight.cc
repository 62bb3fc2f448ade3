#include "kernels/packed_weight.h"

#include <cstring>

namespace jaxcoll::kernels {

PackedWeight::PackedWeight(const Path& path, const Gemm& problem, Range all_columns, int64_t depth,
                           int64_t width)
    : path_(path),
      problem_(problem),
      decoder_(path.decoder(problem.b.type)),
      size_(element_size(problem.b)),
      stride_(weight_stride(problem)),
      column_factors_(problem.b.scale, all_columns),
      panels_((depth * kFloatBytes + kCacheLine) * width),
      staged_(depth * size_ * path.panel),
      copied_rows_((depth * size_ + kCacheLine) * path.panel),
      factors_(depth * width),
      segments_(depth) {}

Tiles PackedWeight::pack(const WeightBlock& block, std::span<const Run> runs, bool compact) {
  const Range depth = block.depth;
  const Range columns = block.columns;
  const int64_t panel = path_.panel;
  const int64_t packed_size = compact ? std::max<int64_t>(2, size_) : kFloatBytes;
  std::span<const Segment> segments = make_segments(depth, columns, runs);

  Panels work = {};
  work.depth = depth.size();
  // The spare line keeps the panels, which are filled side by side, in different cache sets.
  work.panel_stride = round_up(depth.size(), 2) * panel * packed_size + kCacheLine;
  for (int64_t index = 0; index * panel < columns.size(); index += work.count) {
    const int64_t left = columns.size() - index * panel;
    work.in = block.data + index * panel * (problem_.transpose_b ? stride_ : size_);
    work.out = panels_.data() + index * work.panel_stride;
    if (problem_.transpose_b || left < panel) {
      const bool needs_decoding = !compact || size_ == 1 || problem_.b.type == DType::kF16;
      stage(work.in, std::min(panel, left), depth.size(),
            needs_decoding ? staged_.data() : work.out);
      work.in = staged_.data();
      work.row_stride = panel * size_;
      work.count = 1;
      if (!needs_decoding) continue;
    } else {
      work.row_stride = stride_;
      work.count = left / panel;
    }
    if (compact) {
      decoder_.to_compact(work);
    } else {
      decode_scaled(work, segments, index * panel);
    }
  }

  if (!compact) {
    unsegmented_.depth = depth.size();
    segments = {&unsegmented_, 1};
  }
  Tiles tiles = {};
  tiles.panels = panels_.data();
  tiles.panel_stride = work.panel_stride;
  tiles.panel_count = ceil_div(columns.size(), panel);
  tiles.segments = segments.data();
  tiles.segment_count = std::ssize(segments);
  return tiles;
}

std::span<const Segment> PackedWeight::make_segments(Range depth, Range columns,
                                                     std::span<const Run> runs) {
  const int64_t readable = round_up(columns.size(), path_.panel);
  int64_t k = depth.begin;
  for (int64_t i = 0; i < std::ssize(runs); ++i) {
    float* const spare = factors_.data() + i * readable;
    segments_.data()[i] = {runs[i].end - k,
                           column_factors_.at(columns, readable, runs[i].inner, spare)};
    k = runs[i].end;
  }
  return {segments_.data(), runs.size()};
}

// Makes one dense, whole panel of undecoded elements.
void PackedWeight::stage(const std::byte* in, int64_t columns, int64_t depth,
                         std::byte* out) const {
  if (!problem_.transpose_b) {
    const int64_t row_bytes = path_.panel * size_;
    std::memset(out, 0, depth * row_bytes);
    for (int64_t k = 0; k < depth; ++k)
      std::memcpy(out + k * row_bytes, in + k * stride_, columns * size_);
  } else if (shares_cache_sets(stride_)) {
    // The transpose visits each line four times, and a panel's rows would evict each other.
    const int64_t row_bytes = depth * size_ + kCacheLine;
    for (int64_t j = 0; j < columns; ++j)
      std::memcpy(copied_rows_.data() + j * row_bytes, in + j * stride_, depth * size_);
    decoder_.transpose(copied_rows_.data(), row_bytes, columns, depth, out);
  } else {
    decoder_.transpose(in, stride_, columns, depth, out);
  }
}

void PackedWeight::decode_scaled(const Panels& panels, std::span<const Segment> segments,
                                 int64_t first_factor) const {
  int64_t k = 0;
  for (const Segment& segment : segments) {
    Panels part = panels;
    part.in += k * panels.row_stride;
    part.out += k * path_.panel * kFloatBytes;
    part.depth = segment.depth;
    decoder_.to_f32(part, segment.factors + first_factor);
    k += segment.depth;
  }
}

}  // namespace jaxcoll::kernels
