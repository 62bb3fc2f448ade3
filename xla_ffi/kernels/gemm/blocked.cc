// The driver for many rows. Tasks share nothing, and never wait for each other.
#include "kernels/gemm/drivers.h"
#include "kernels/gemm/unpacker.h"

namespace jaxcoll::kernels {
namespace {

struct Grid {
  int64_t rows;
  int64_t columns;
};

// The cut of `c` with which the busiest worker finishes first.
Grid choose_grid(int64_t m, int64_t n, const Blocking& blocking, int64_t workers) {
  constexpr int64_t kMaxRounds = 8;  // of tasks, that the columns are cut to fill
  // Sums take some 8 KiB for each row of each worker.
  const int64_t max_rows =
      blocking.keeps_sums ? std::clamp(3072 / workers, blocking.max_rows / 4, blocking.max_rows)
                          : blocking.max_rows;
  const int64_t row_units = ceil_div(m, blocking.row_unit);
  const int64_t column_units = ceil_div(n, kColumnUnit);
  const Grid fewest = {ceil_div(m, max_rows), ceil_div(n, blocking.max_columns)};
  const int64_t most_rows =
      std::clamp(m / blocking.row_unit, fewest.rows, fewest.rows + workers - 1);
  // Spare tasks let a fast core take over from one that is shared or starts late.
  const int64_t min_rounds = workers > 1 ? kMaxRounds / 2 : 1;
  Grid best = fewest;
  int64_t best_time = INT64_MAX;
  for (int64_t rows = fewest.rows; rows <= most_rows; ++rows) {
    for (int64_t rounds = min_rounds; rounds <= kMaxRounds; ++rounds) {
      const int64_t columns = std::clamp(rounds * workers / rows, fewest.columns, column_units);
      const int64_t height = ceil_div(row_units, rows) * blocking.row_unit + blocking.decode_cost;
      const int64_t width = ceil_div(column_units, columns) * kColumnUnit + blocking.decode_cost;
      const int64_t time = ceil_div(rows * columns, workers) * height * width;
      if (time >= best_time) continue;
      best = {rows, columns};
      best_time = time;
    }
  }
  return best;
}

// The offsets of a block's cache lines from its first element.
Prefetch list_lines(const Gemm& p, const Blocking& blocking, Range columns, Scratch& memory) {
  if (!blocking.fetches_ahead) return {};
  const int64_t size = ceil_div(bits_of(p.b), 8);
  const int64_t depth = std::min(blocking.depth, p.k);
  const int64_t width = std::min(blocking.width, columns.size());
  const int64_t rows = p.transpose_b ? width : depth;
  const int64_t steps =
      ceil_div((p.transpose_b ? depth : width) * bits_of(p.b), 8 * size * kCacheLine);
  auto* const offsets = memory.reserve<int64_t>(rows * steps);
  for (int64_t row = 0; row < rows; ++row) {
    // Blocks follow each other along the row, so an unaligned first line is already in cache.
    for (int64_t step = 0; step < steps; ++step) {
      offsets[row * steps + step] = row * b_stride(p) + (step * size + 1) * kCacheLine - 1;
    }
  }
  return {0, offsets, rows * steps, size};
}

// Visits the blocks by pass, then by column, then along the pass.
void run_task(const Plan& plan, Range rows, Range columns) {
  const Gemm& p = plan.problem();
  const Blocking& blocking = plan.blocking();
  const Weights stored = stored_weights(p);
  Scratch a, sums, lines;
  std::optional<Unpacker> unpacker;
  if (plan.needs_unpacking()) unpacker.emplace(plan.unpack(), p);
  Prefetch ahead = list_lines(p, blocking, columns, lines);
  // Blocks are about equally wide, since a narrow one has too little time to prefetch the next.
  const int64_t column_blocks = ceil_div(columns.size(), blocking.width);
  for (int64_t first = 0; first < p.k; first += blocking.pass) {
    const Range pass = Range{0, p.k}.part(first, blocking.pass);
    const Work work = plan.work(rows, columns, pass, a, sums);
    if (plan.kernel().decode_a) plan.kernel().decode_a(work);
    for (int64_t j = 0; j < column_blocks; ++j) {
      const Range across = piece(columns, std::min(blocking.width, kColumnUnit), column_blocks, j);
      for (int64_t k = pass.begin; k < pass.end; k += blocking.depth) {
        const Range depth = pass.part(k, blocking.depth);
        const int64_t next = depth.end < pass.end       ? stored.offset(depth.end, across.begin)
                             : across.end < columns.end ? stored.offset(pass.begin, across.end)
                                                        : stored.offset(pass.end, columns.begin);
        ahead.base = reinterpret_cast<uintptr_t>(p.b.data) + next;
        const Stretches stretches = work.stretches.over(depth);
        const Weights b = unpacker ? unpacker->block(stretches, across) : stored;
        plan.kernel().multiply(work, {b, stretches, across, ahead});
      }
    }
  }
}

}  // namespace

void run_blocked(const Plan& plan, Range columns, const Team& team) {
  const Gemm& p = plan.problem();
  const int64_t workers = useful_workers(plan, team, /*repeats_work=*/true);
  const Grid grid = choose_grid(p.m, columns.size(), plan.blocking(), workers);
  run_tasks(team, workers, grid.rows * grid.columns, [&](int64_t task) {
    run_task(plan, piece({0, p.m}, plan.blocking().row_unit, grid.rows, task / grid.columns),
             piece(columns, kColumnUnit, grid.columns, task % grid.columns));
  });
}

}  // namespace jaxcoll::kernels
