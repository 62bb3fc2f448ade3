// GEMM for many rows. A task owns a block of `c` and decodes what it needs of both operands into
// its own cache, so tasks share nothing and never wait for each other.
#include "kernels/gemm_blocks.h"
#include "kernels/packed_weight.h"

namespace jaxcoll::kernels {
namespace {

// Many rows repay full decoding. Wide types gain less from compact panels.
bool has_many_rows(const Gemm& p) { return p.m > (element_size(p.b) == 1 ? 96 : 48); }

bool tries_compact(const Gemm& p) { return !has_many_rows(p) && can_scale_sums(p.b); }

Blocking choose_blocking(const Path& path, const Gemm& p) {
  if (has_many_rows(p)) return {kMaxDepth, 64, 1};
  // With fewer rows, reading `b` matters more: each block continues the last one's rows in memory.
  const int64_t size = element_size(p.b);
  if (p.transpose_b) {
    const int64_t blocks = 160 / (p.m + 4);  // about 256 KiB of `a`
    return {kMaxDepth, size == 1 ? kColumnUnit : path.panel, blocks};
  }
  // Rows a page apart share cache sets, and it takes four sets to keep enough fetches in flight.
  return {p.m > 24 ? 256 : 128, size == kFloatBytes ? 128 : 256, 1};
}

class PackedTask {
 public:
  PackedTask(const Path& path, const Gemm& problem, const Blocking& blocking, Range rows,
             Range columns)
      : path_(path),
        problem_(problem),
        decoder_(path.decoder(problem.b.type)),
        depth_(blocking.depth),
        rows_(rows),
        columns_(columns),
        padded_columns_(round_up(columns.size(), path.panel)),
        tile_count_(ceil_div(rows.size(), kTileRows)),
        walk_(problem, blocking, columns),
        tiles_(tile_count_),
        decoded_(kTileRows * depth_),
        a_(blocking.blocks * rows.size() * depth_),
        runs_(blocking.blocks * depth_),
        block_runs_(blocking.blocks),
        b_(path, problem, columns, blocking.depth, blocking.width),
        sums_(rows.size() * padded_columns_) {
    // Rows are dealt out evenly, since short tiles are slow.
    for (int64_t t = 0; t < tile_count_; ++t)
      tiles_.data()[t] = piece(rows.size(), 1, tile_count_, t);
  }

  void run() {
    walk_.run(
        [this](Range stretch) {
          compact_ = tries_compact(problem_) && prepare(stretch, element_size(problem_.b) == 1);
          if (!compact_) prepare(stretch, false);
        },
        [this](const WeightBlock& block) { multiply(block); });
  }

 private:
  std::span<const Range> tiles() const { return {tiles_.data(), tiles_.data() + tile_count_}; }
  float* sums_of(Range tile) const { return sums_.data() + tile.begin * padded_columns_; }
  float* a_of(int64_t block, Range tile) const {
    return a_.data() + (block * rows_.size() + tile.begin) * depth_;
  }

  // Does what all columns share. False if `a` cannot be amplified.
  bool prepare(Range stretch, bool amplify) {
    for (int64_t block = 0; block < walk_.count(stretch); ++block) {
      const Range depth = walk_.depth(stretch, block);
      block_runs_.data()[block] = cut_runs(problem_.b.scale, depth, runs_.data() + block * depth_);
      for (const Range& tile : tiles()) {
        decode_a(path_, problem_, {rows_.begin + tile.begin, rows_.begin + tile.end}, depth,
                 decoded_.data(), depth_);
        for (int64_t i = 0; i < tile.size(); ++i) {
          float* const row = decoded_.data() + i * depth_;
          if (amplify && !path_.amplify(row, depth.size(), decoder_.compact_gain)) return false;
          path_.deal(row, depth.size(), tile.size(), a_of(block, tile) + i * kTileStep);
        }
      }
    }
    return true;
  }

  void multiply(const WeightBlock& block) {
    const ByRows<Tiles&>& by_rows = compact_ ? decoder_.compact_tiles : path_.f32_tiles;
    Tiles work = b_.pack(block, block_runs_.data()[block.index], compact_);
    work.ahead = block.next;
    work.is_first = block.depth.begin == 0;
    work.c_stride = problem_.n;
    const bool is_last = block.depth.end == problem_.k;
    work.final_panels = is_last ? block.columns.size() / path_.panel : 0;
    const int64_t whole = work.final_panels * path_.panel;
    for (const Range& tile : tiles()) {
      work.a = a_of(block.index, tile);
      work.sums = sums_of(tile) + (block.columns.begin - columns_.begin) * tile.size();
      work.c = problem_.c + (rows_.begin + tile.begin) * problem_.n + block.columns.begin;
      by_rows.loops[tile.size() - 1](work);
      // A ragged last panel has stayed in the sums.
      for (int64_t i = 0; is_last && whole < block.columns.size() && i < tile.size(); ++i) {
        std::copy_n(work.sums + whole * tile.size() + i * path_.panel, block.columns.size() - whole,
                    work.c + i * problem_.n + whole);
      }
    }
  }

  const Path& path_;
  const Gemm& problem_;
  const Decoder& decoder_;
  const int64_t depth_;  // of a whole block
  const Range rows_;
  const Range columns_;
  const int64_t padded_columns_;
  const int64_t tile_count_;
  const BlockWalk walk_;
  Scratch<Range> tiles_;  // counted from the task's first row
  Scratch<float> decoded_;
  Scratch<float> a_;
  Scratch<Run> runs_;
  Scratch<std::span<const Run>> block_runs_;
  PackedWeight b_;
  // The rows of `c` often share cache sets, so sums are kept in the order that tiles visit them.
  Scratch<float> sums_;
  bool compact_ = false;
};

}  // namespace

void gemm_packed(const Path& path, const Gemm& problem, const Team& team) {
  const Blocking blocking = choose_blocking(path, problem);
  const int64_t workers = useful_workers(problem, team);
  const TaskLimits limits = {
      // Whether compact panels are safe depends on all of a task's rows, so those must not depend
      // on the team.
      .min_rows = tries_compact(problem) ? problem.m : kTileRows,
      // For each of its rows, a worker keeps 2 KiB of decoded `a` and some 8 KiB of sums.
      .max_rows = std::clamp<int64_t>(3072 / workers, 132, 516),
      .max_columns = std::max<int64_t>(2048, (1 << 19) / problem.m),
  };
  run_grid(problem, team, workers, limits, [&](Range rows, Range columns) {
    PackedTask(path, problem, blocking, rows, columns).run();
  });
}

}  // namespace jaxcoll::kernels
