// GEMM for many rows. A task owns a block of `c` and decodes what it needs of both operands into
// its own cache, so tasks share nothing and never wait for each other.
#include "kernels/gemm_common.h"
#include "kernels/packed_weight.h"

namespace jaxcoll::kernels {
namespace {

// Depends on the problem alone, because it decides how sums are rounded.
struct Blocking {
  int64_t depth;   // of a block of `b`
  int64_t width;   // of a block of `b`
  int64_t blocks;  // along K, for which `a` is decoded at once
  bool compact;    // whether to try compact panels
};

Blocking choose_blocking(const Path& path, const Gemm& p) {
  // Many rows repay full decoding, and a block in the L2 cache. bf16 is short of a register in the
  // compact loop, so it gets there sooner.
  const int64_t many_rows = p.b.type == DType::kBF16 ? 25 : 41;
  if (p.m >= many_rows) return {kMaxDepth, 64, 1, false};
  // Otherwise the block stays near the L1 cache, and the next one continues the same rows in
  // memory.
  const int64_t size = element_size(p.b);
  const bool compact = can_scale_sums(p.b);
  const bool narrow = compact && size < kFloatBytes;
  if (!p.transpose_b) return {size == 1 ? 128 : 64, narrow ? 128 : 64, 1, compact};
  const int64_t blocks = 160 / (p.m + 4);  // about 256 KiB of `a`
  return {narrow ? kMaxDepth : kMaxDepth / 2, path.panel, blocks, compact};
}

class Task {
 public:
  Task(const Path& path, const Gemm& problem, const Blocking& blocking, Range rows, Range columns)
      : path_(path),
        problem_(problem),
        decoder_(path.decoder(problem.b.type)),
        blocking_(blocking),
        rows_(rows),
        columns_(columns),
        a_(blocking.blocks * rows.size() * kPackedStride),
        runs_(blocking.blocks * blocking.depth),
        block_runs_(blocking.blocks),
        b_(path, problem, columns, blocking.depth, blocking.width) {}

  void run() {
    const int64_t length = blocking_.blocks * blocking_.depth;
    for (int64_t k = 0; k < problem_.k; k += length) {
      const Range stretch = {k, std::min(k + length, problem_.k)};
      compact_ = blocking_.compact && prepare(stretch, element_size(problem_.b) == 1);
      if (!compact_) prepare(stretch, false);
      for (int64_t j = columns_.begin; j < columns_.end; j += blocking_.width) {
        sweep(stretch, {j, std::min(j + blocking_.width, columns_.end)});
      }
    }
  }

 private:
  using Loop = void (*)(const Tiles&);

  Range block_depth(Range stretch, int64_t block) const {
    const int64_t begin = stretch.begin + block * blocking_.depth;
    return {begin, std::min(begin + blocking_.depth, stretch.end)};
  }

  float* a_block(int64_t block) const { return a_.data() + block * rows_.size() * kPackedStride; }

  // Does what all columns share. False if `a` cannot be amplified.
  bool prepare(Range stretch, bool amplify) {
    for (int64_t block = 0; block * blocking_.depth < stretch.size(); ++block) {
      const Range depth = block_depth(stretch, block);
      block_runs_.data()[block] =
          cut_runs(problem_.b.scale, depth, runs_.data() + block * blocking_.depth);
      decode_a(path_, problem_, rows_, depth, a_block(block), kPackedStride);
      for (int64_t i = 0; amplify && i < rows_.size(); ++i) {
        float* const row = a_block(block) + i * kPackedStride;
        if (!path_.amplify(row, depth.size(), decoder_.compact_gain)) return false;
      }
    }
    return true;
  }

  void sweep(Range stretch, Range columns) {
    for (int64_t block = 0; block * blocking_.depth < stretch.size(); ++block) {
      const Range depth = block_depth(stretch, block);
      Tiles tiles = b_.pack(depth, columns, block_runs_.data()[block], compact_);
      tiles.a = a_block(block);
      tiles.c = problem_.c + rows_.begin * problem_.n + columns.begin;
      tiles.c_stride = problem_.n;
      tiles.accumulate = depth.begin > 0;
      if (depth.end < stretch.end) {
        tiles.ahead = b_.lines(depth.end, columns.begin);
      } else if (columns.end < columns_.end) {
        tiles.ahead = b_.lines(stretch.begin, columns.end);
      } else {
        tiles.ahead = b_.lines(stretch.end, columns_.begin);
      }
      multiply(tiles, columns.size() % path_.panel);
    }
  }

  // Deals the rows out evenly, since short tiles are slow, and with them the lines to prefetch.
  void multiply(const Tiles& block, int64_t ragged_columns) const {
    const ByRows<Tiles>& by_rows = compact_ ? decoder_.compact_tiles : path_.f32_tiles;
    const int64_t count = ceil_div(rows_.size(), kTileRows);
    const int64_t height = rows_.size() / count;
    const int64_t taller = rows_.size() % count;
    Tiles tiles = block;
    tiles.ahead.share =
        ceil_div(block.ahead.count, count * std::max<int64_t>(1, block.panel_count));
    int64_t fetched = 0;
    for (int64_t t = 0, row = 0; t < count; ++t) {
      const int64_t rows = t < taller ? height + 1 : height;
      tiles.a = block.a + row * kPackedStride;
      tiles.c = block.c + row * block.c_stride;
      tiles.ahead.offsets = block.ahead.offsets + fetched;
      tiles.ahead.count =
          std::min(tiles.ahead.share * block.panel_count, block.ahead.count - fetched);
      const Loop loop = by_rows.loops[rows - 1];
      loop(tiles);
      if (ragged_columns > 0) multiply_ragged(loop, tiles, rows, ragged_columns);
      fetched += tiles.ahead.count;
      row += rows;
    }
  }

  // The panel after the whole ones works on a padded copy of its part of `c`.
  void multiply_ragged(Loop loop, Tiles tiles, int64_t rows, int64_t columns) const {
    float padded[kTileRows * kMaxPanel] = {};
    tiles.first_factor = tiles.panel_count * path_.panel;
    float* const c = tiles.c + tiles.first_factor;
    tiles.panels += tiles.panel_count * tiles.panel_stride;
    tiles.panel_count = 1;
    tiles.c = padded;
    tiles.c_stride = kMaxPanel;
    tiles.ahead.count = 0;
    for (int64_t i = 0; tiles.accumulate && i < rows; ++i) {
      std::copy_n(c + i * problem_.n, columns, padded + i * kMaxPanel);
    }
    loop(tiles);
    for (int64_t i = 0; i < rows; ++i)
      std::copy_n(padded + i * kMaxPanel, columns, c + i * problem_.n);
  }

  const Path& path_;
  const Gemm& problem_;
  const Decoder& decoder_;
  const Blocking blocking_;
  const Range rows_;
  const Range columns_;
  Scratch<float> a_;
  Scratch<Run> runs_;
  Scratch<std::span<const Run>> block_runs_;
  PackedWeight b_;
  bool compact_ = false;
};

struct Grid {
  int64_t rows;
  int64_t columns;
};

// The cut of `c` with which the busiest worker finishes first.
Grid choose_grid(const Gemm& p, const Blocking& blocking, int64_t workers) {
  constexpr int64_t kDecodeCost = 6;  // of an element, in multiply-adds
  constexpr int64_t kMaxRounds = 8;   // of tasks, that the columns are cut to fill
  // Each worker keeps 2 KiB of decoded `a` for each of its rows.
  const int64_t max_rows = std::clamp<int64_t>(3072 / workers, 132, 516);
  const int64_t fewest = ceil_div(p.m, max_rows);
  const int64_t row_units = ceil_div(p.m, kTileRows);
  const int64_t column_units = ceil_div(p.n, kColumnUnit);
  // Whether compact panels are safe depends on all of a task's rows, which must not depend on the
  // team.
  const int64_t most = blocking.compact ? fewest : std::min(fewest + workers - 1, row_units);
  // Spare tasks let a fast core take over from one that is shared or starts late.
  const int64_t min_rounds = workers > 1 ? kMaxRounds / 2 : 1;
  Grid best = {fewest, 1};
  int64_t best_time = INT64_MAX;
  for (int64_t rows = fewest; rows <= most; ++rows) {
    for (int64_t rounds = min_rounds; rounds <= kMaxRounds; ++rounds) {
      const int64_t columns = std::clamp<int64_t>(rounds * workers / rows, 1, column_units);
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
  const Blocking blocking = choose_blocking(path, problem);
  const int64_t workers = useful_workers(problem, team);
  const Grid grid = choose_grid(problem, blocking, workers);
  run_tasks(team, workers, grid.rows * grid.columns, [&](int64_t task) {
    const Range rows = piece(problem.m, kTileRows, grid.rows, task / grid.columns);
    const Range columns = piece(problem.n, kColumnUnit, grid.columns, task % grid.columns);
    Task(path, problem, blocking, rows, columns).run();
  });
}

}  // namespace jaxcoll::kernels
