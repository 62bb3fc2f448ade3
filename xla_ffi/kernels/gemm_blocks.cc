#include "kernels/gemm_blocks.h"

namespace jaxcoll::kernels {
namespace {

struct Grid {
  int64_t rows;
  int64_t columns;
};

Grid choose_grid(const Gemm& p, int64_t workers, const TaskLimits& limits) {
  constexpr int64_t kDecodeCost = 6;  // of an element, in multiply-adds
  constexpr int64_t kMaxRounds = 8;   // of tasks, that the columns are cut to fill
  const int64_t row_units = ceil_div(p.m, kTileRows);
  const int64_t column_units = ceil_div(p.n, kColumnUnit);
  const Grid fewest = {ceil_div(p.m, limits.max_rows), ceil_div(p.n, limits.max_columns)};
  const int64_t most_rows =
      std::clamp(p.m / limits.min_rows, fewest.rows, fewest.rows + workers - 1);
  // Spare tasks let a fast core take over from one that is shared or starts late.
  const int64_t min_rounds = workers > 1 ? kMaxRounds / 2 : 1;
  Grid best = fewest;
  int64_t best_time = INT64_MAX;
  for (int64_t rows = fewest.rows; rows <= most_rows; ++rows) {
    for (int64_t rounds = min_rounds; rounds <= kMaxRounds; ++rounds) {
      const int64_t columns = std::clamp(rounds * workers / rows, fewest.columns, column_units);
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

BlockWalk::BlockWalk(const Gemm& problem, const Blocking& blocking, Range columns)
    : problem_(problem),
      blocking_(blocking),
      column_blocks_(ceil_div(columns.size(), blocking.width)),
      columns_(columns),
      lines_(blocking.depth * blocking.width * element_size(problem.b) / kCacheLine +
             blocking.depth + blocking.width) {
  const int64_t depth = std::min(blocking.depth, problem.k);
  const int64_t width = std::min(blocking.width, columns.size());
  const int64_t rows = problem.transpose_b ? width : depth;
  const int64_t length = (problem.transpose_b ? depth : width) * element_size(problem.b);
  for (int64_t row = 0; row < rows; ++row) {
    // Blocks follow each other along the row, so an unaligned first line is already in cache.
    for (int64_t at = 0; at < length; at += element_size(problem.b) * kCacheLine) {
      lines_.data()[line_count_++] = row * weight_stride(problem) + at + kCacheLine - 1;
    }
  }
}

// Blocks are about equally wide, since a narrow one has too little time to prefetch the next.
Range BlockWalk::columns(int64_t index) const {
  const int64_t unit = std::min(blocking_.width, kColumnUnit);
  const Range part = piece(columns_.size(), unit, column_blocks_, index);
  return {columns_.begin + part.begin, columns_.begin + part.end};
}

WeightBlock BlockWalk::block(Range stretch, int64_t index, Range across) const {
  const Range along = depth(stretch, index);
  const auto offset = [&](int64_t k, int64_t j) { return weight_offset(problem_, k, j); };
  const int64_t next = along.end < stretch.end     ? offset(along.end, across.begin)
                       : across.end < columns_.end ? offset(stretch.begin, across.end)
                                                   : offset(stretch.end, columns_.begin);
  return {index,
          along,
          across,
          bytes(problem_.b) + offset(along.begin, across.begin),
          {reinterpret_cast<uintptr_t>(problem_.b.data) + next, lines_.data(), line_count_,
           element_size(problem_.b)}};
}

void run_grid(const Gemm& problem, const Team& team, int64_t workers, const TaskLimits& limits,
              const std::function<void(Range, Range)>& body) {
  const Grid grid = choose_grid(problem, workers, limits);
  run_tasks(team, workers, grid.rows * grid.columns, [&](int64_t task) {
    body(piece(problem.m, kTileRows, grid.rows, task / grid.columns),
         piece(problem.n, kColumnUnit, grid.columns, task % grid.columns));
  });
}

}  // namespace jaxcoll::kernels
