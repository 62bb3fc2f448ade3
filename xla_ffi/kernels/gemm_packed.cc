// GEMM for many rows. A task owns a block of `c` and decodes what it needs of both operands into
// its own cache, so tasks share nothing and never wait for each other.
#include <cstring>

#include "kernels/gemm_common.h"

namespace jaxcoll::kernels {
namespace {

constexpr int64_t kColumnUnit = 64;

// Depends on the problem alone, because `depth` decides how sums are rounded.
struct Blocking {
  int64_t depth;    // of a block of `b`
  int64_t width;    // of a block of `b`
  int64_t stretch;  // of K that is decoded of `a` at once; a multiple of `depth`
  bool halves;
};

Blocking choose_blocking(const Gemm& p) {
  if (p.m > 96) {
    const int64_t d = 256;
    return {d, 128, d, false};
  }
  const bool halves = 1 && (p.b.type == DType::kF8E4M3FN || p.b.type == DType::kF8E5M2);
  if (!p.transpose_b) {
    const int64_t d = 64;
    return {d, halves ? 128 : 64, d, halves};
  }
  const int64_t d = halves ? 512 : 256;
  return {d, 16, std::max<int64_t>(1, 32768 / p.m / d) * d, halves};
}

class Task {
 public:
  Task(const Path& path, const Gemm& problem, const Blocking& blocking, Range rows, Range columns)
      : path_(path),
        p_(problem),
        decoder_(path.decoder(problem.b.type)),
        blocking_(blocking),
        rows_(rows),
        columns_(columns),
        size_(element_size(problem.b)),
        b_stride_((problem.transpose_b ? problem.k : problem.n) * size_),
        a_(blocking.stretch / blocking.depth * rows.size() * kPackedStride),
        panels_((blocking.depth * 4 + kCacheLine) * blocking.width),
        raw_(blocking.depth * path.panel * size_),
        lines_(blocking.depth * blocking.width * size_ / kCacheLine + blocking.depth +
               blocking.width),
        runs_(problem.b.scale, blocking.depth),
        segments_(blocking.depth),
        factors_(blocking.depth * blocking.width) {
    list_lines();
  }

  void run() {
    for (int64_t k = 0; k < p_.k; k += blocking_.stretch) {
      const Range stretch = {k, std::min(k + blocking_.stretch, p_.k)};
      halves_ = blocking_.halves && pack_a(stretch, true);
      if (!halves_) pack_a(stretch, false);
      for (int64_t j = columns_.begin; j < columns_.end; j += blocking_.width) {
        sweep(stretch, {j, std::min(j + blocking_.width, columns_.end)});
      }
    }
  }

 private:
  int64_t b_offset(int64_t k, int64_t j) const {
    return p_.transpose_b ? j * b_stride_ + k * size_ : k * b_stride_ + j * size_;
  }

  float* a_block(int64_t k_in_stretch) const {
    return a_.data() + k_in_stretch / blocking_.depth * rows_.size() * kPackedStride;
  }

  // The cache lines of a block of `b`, relative to its first element.
  void list_lines() {
    const int64_t depth = std::min(blocking_.depth, p_.k);
    const int64_t width = std::min(blocking_.width, columns_.size());
    const int64_t rows = p_.transpose_b ? width : depth;
    const int64_t length = (p_.transpose_b ? depth : width) * size_;
    for (int64_t row = 0; row < rows; ++row) {
      // Blocks follow each other along the row, so an unaligned first line is already there.
      for (int64_t at = 0; at < length; at += kCacheLine) {
        lines_.data()[line_count_++] = row * b_stride_ + at + kCacheLine - 1;
      }
    }
    if (0) line_count_ = 0;
  }

  bool pack_a(Range stretch, bool amplify) {
    for (int64_t k = stretch.begin; k < stretch.end; k += blocking_.depth) {
      const Range depth = {k, std::min(k + blocking_.depth, stretch.end)};
      float* const out = a_block(k - stretch.begin);
      decode_a(path_, p_, rows_, depth, out, kPackedStride);
      for (int64_t i = 0; amplify && i < rows_.size(); ++i) {
        if (!path_.amplify(out + i * kPackedStride, depth.size(), decoder_.gain)) return false;
      }
    }
    return true;
  }

  void sweep(Range stretch, Range columns) {
    const ColumnFactors factors(p_.b.scale, columns, round_up(columns.size(), path_.panel));
    for (int64_t k = stretch.begin; k < stretch.end; k += blocking_.depth) {
      const Range depth = {k, std::min(k + blocking_.depth, stretch.end)};
      int64_t next = b_offset(depth.end, columns.begin);
      if (depth.end == stretch.end) {
        next = columns.end < columns_.end ? b_offset(stretch.begin, columns.end)
                                          : b_offset(stretch.end, columns_.begin);
      }
      const std::span<const Segment> segments = cut(depth, factors);
      pack_b(depth, columns, segments);
      const Segment all = {depth.size(), nullptr};
      multiply(a_block(k - stretch.begin), depth, columns, halves_ ? segments : std::span(&all, 1),
               next);
    }
  }

  std::span<const Segment> cut(Range depth, const ColumnFactors& factors) {
    size_t count = 0;
    int64_t k = depth.begin;
    for (const Run& run : runs_.cut(depth)) {
      segments_.data()[count] = {run.end - k,
                                 factors.at(run.inner, factors_.data() + count * blocking_.width)};
      ++count;
      k = run.end;
    }
    return {segments_.data(), count};
  }

  int64_t packed_row_bytes() const { return path_.panel * (halves_ ? 2 : 4); }
  int64_t panel_stride() const { return blocking_.depth * packed_row_bytes() + kCacheLine; }

  void pack_b(Range depth, Range columns, std::span<const Segment> segments) {
    const int64_t panel = path_.panel;
    for (int64_t j = 0; j < columns.size();) {
      const int64_t left = columns.size() - j;
      Panels work = {bytes(p_.b) + b_offset(depth.begin, columns.begin + j),
                     b_stride_,
                     depth.size(),
                     left / panel,
                     panels_.data() + j / panel * panel_stride(),
                     panel_stride()};
      if (p_.transpose_b || left < panel) {
        stage(work.in, std::min(panel, left), depth.size());
        work.in = raw_.data();
        work.row_stride = panel * size_;
        work.count = 1;
      }
      if (halves_) {
        decoder_.to_f16(work);
      } else {
        for (const Segment& segment : segments) {
          work.depth = segment.depth;
          decoder_.to_f32(work, segment.factors + j);
          if (&segment == &segments.back()) break;
          work.in += segment.depth * work.row_stride;
          work.out += segment.depth * packed_row_bytes();
        }
      }
      j += work.count * panel;
    }
  }

  // Makes a dense, whole panel of undecoded elements.
  void stage(const std::byte* in, int64_t columns, int64_t depth) {
    if (p_.transpose_b) return decoder_.transpose(in, b_stride_, columns, depth, raw_.data());
    const int64_t stride = path_.panel * size_;
    std::memset(raw_.data(), 0, depth * stride);
    for (int64_t k = 0; k < depth; ++k) {
      std::memcpy(raw_.data() + k * stride, in + k * b_stride_, columns * size_);
    }
  }

  // Each tile also fetches its share of the next block of `b`, which starts at byte `next`.
  void multiply(const float* a, Range depth, Range columns, std::span<const Segment> segments,
                int64_t next) {
    const int64_t row_tiles = ceil_div(rows_.size(), kTileRows);
    const int64_t ragged = columns.size() % path_.panel;
    Tiles tiles = {};
    tiles.panels = panels_.data();
    tiles.panel_stride = panel_stride();
    tiles.panel_count = columns.size() / path_.panel;
    tiles.segments = segments.data();
    tiles.segment_count = std::ssize(segments);
    tiles.c_stride = p_.n;
    tiles.accumulate = depth.begin > 0;
    tiles.ahead.base = reinterpret_cast<uintptr_t>(p_.b.data) + next;
    tiles.ahead.share = ceil_div(line_count_, row_tiles * std::max<int64_t>(1, tiles.panel_count));
    int64_t fetched = 0;
    for (int64_t t = 0; t < row_tiles; ++t) {
      const Range rows = piece(rows_.size(), 1, row_tiles, t);
      tiles.a = a + rows.begin * kPackedStride;
      tiles.c = p_.c + (rows_.begin + rows.begin) * p_.n + columns.begin;
      tiles.ahead.offsets = lines_.data() + fetched;
      tiles.ahead.count = std::min(tiles.ahead.share * tiles.panel_count, line_count_ - fetched);
      fetched += tiles.ahead.count;
      const auto kernel = (halves_ ? path_.f16_tiles : path_.f32_tiles)[rows.size() - 1];
      kernel(tiles);
      if (ragged) multiply_ragged(kernel, tiles, rows.size(), ragged);
    }
  }

  // The panel after the whole ones works on a padded copy of its part of `c`.
  void multiply_ragged(void (*kernel)(const Tiles&), Tiles tiles, int64_t rows,
                       int64_t columns) const {
    float padded[kTileRows][kMaxPanel] = {};
    tiles.first_factor = tiles.panel_count * path_.panel;
    float* const c = tiles.c + tiles.first_factor;
    tiles.panels += tiles.panel_count * tiles.panel_stride;
    tiles.panel_count = 1;
    tiles.c = padded[0];
    tiles.c_stride = kMaxPanel;
    tiles.ahead.count = 0;
    for (int64_t i = 0; tiles.accumulate && i < rows; ++i)
      std::copy_n(c + i * p_.n, columns, padded[i]);
    kernel(tiles);
    for (int64_t i = 0; i < rows; ++i) std::copy_n(padded[i], columns, c + i * p_.n);
  }

  const Path& path_;
  const Gemm& p_;
  const Decoder& decoder_;
  const Blocking blocking_;
  const Range rows_;
  const Range columns_;
  const int64_t size_;      // of an element of `b`
  const int64_t b_stride_;  // in bytes
  bool halves_ = false;
  Scratch<float> a_;
  Scratch<std::byte> panels_;
  Scratch<std::byte> raw_;
  Scratch<int64_t> lines_;
  int64_t line_count_ = 0;
  Runs runs_;
  Scratch<Segment> segments_;
  Scratch<float> factors_;
};

struct Grid {
  int64_t rows;
  int64_t columns;
};

// The cut of `c` with which the busiest worker finishes first.
Grid choose_grid(const Gemm& p, const Blocking& blocking, int64_t workers) {
  constexpr int64_t kDecodeCost = 6;  // of an element, in multiply-adds
  const int64_t fewest = ceil_div(p.m, 516);
  const int64_t row_units = ceil_div(p.m, kTileRows);
  const int64_t column_units = ceil_div(p.n, kColumnUnit);
  // Whether f16 panels are safe depends on all of a task's rows, which must not depend on the team.
  const int64_t most = blocking.halves ? fewest : std::min(fewest + workers - 1, row_units);
  Grid best = {fewest, 1};
  int64_t best_time = INT64_MAX;
  for (int64_t rows = fewest; rows <= most; ++rows) {
    for (int64_t columns = 1; columns <= std::min(workers, column_units); ++columns) {
      const int64_t height = ceil_div(row_units, rows) * kTileRows + kDecodeCost;
      const int64_t width = ceil_div(column_units, columns) * kColumnUnit + kDecodeCost;
      const int64_t time = ceil_div(rows * columns, workers) * height * width;
      if (time >= best_time) continue;
      best = {rows, columns};
      best_time = time;
    }
  }
  return best;
}

}  // namespace

void gemm_packed(const Path& path, const Gemm& problem, const Team& team) {
  const Blocking blocking = choose_blocking(problem);
  const int64_t workers = useful_workers(problem, team);
  const Grid grid = choose_grid(problem, blocking, workers);
  run_tasks(team, workers, grid.rows * grid.columns, [&](int64_t task) {
    const Range rows = piece(problem.m, kTileRows, grid.rows, task / grid.columns);
    const Range columns = piece(problem.n, kColumnUnit, grid.columns, task % grid.columns);
    Task(path, problem, blocking, rows, columns).run();
  });
}

}  // namespace jaxcoll::kernels
