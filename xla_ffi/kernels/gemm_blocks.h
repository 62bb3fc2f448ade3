// How the blocked GEMMs cut `c` into tasks, and a task's part of `b` into blocks.
#pragma once

#include "kernels/gemm_common.h"

namespace jaxcoll::kernels {

// Depends on the problem alone, because it decides how sums are rounded.
struct Blocking {
  int64_t depth;   // of a block of `b`
  int64_t width;   // of a block of `b`
  int64_t blocks;  // along K, for which `a` is decoded at once: a stretch
};

struct WeightBlock {
  int64_t index;  // in its stretch
  Range depth;
  Range columns;
  const std::byte* data;
  Prefetch next;  // all of the block that follows, which may lie outside `b`
};

// The order in which a task visits its blocks: by stretch, then by column, then along the stretch.
class BlockWalk {
 public:
  BlockWalk(const Gemm& problem, const Blocking& blocking, Range columns);

  // Calls prepare(stretch) before visit(block) for each block of the stretch.
  template <class Prepare, class Visit>
  void run(const Prepare& prepare, const Visit& visit) const {
    const int64_t length = blocking_.blocks * blocking_.depth;
    for (int64_t k = 0; k < problem_.k; k += length) {
      const Range stretch = {k, std::min(k + length, problem_.k)};
      prepare(stretch);
      for (int64_t j = 0; j < column_blocks_; ++j) {
        const Range across = columns(j);
        for (int64_t i = 0; i < count(stretch); ++i) visit(block(stretch, i, across));
      }
    }
  }

  int64_t count(Range stretch) const { return ceil_div(stretch.size(), blocking_.depth); }
  Range depth(Range stretch, int64_t index) const {
    const int64_t begin = stretch.begin + index * blocking_.depth;
    return {begin, std::min(begin + blocking_.depth, stretch.end)};
  }

 private:
  Range columns(int64_t index) const;
  WeightBlock block(Range stretch, int64_t index, Range across) const;

  const Gemm& problem_;
  const Blocking blocking_;
  const int64_t column_blocks_;
  const Range columns_;
  Scratch<int64_t> lines_;
  int64_t line_count_ = 0;
};

struct TaskLimits {
  int64_t min_rows;  // unless there is only one row of tasks
  int64_t max_rows;
  int64_t max_columns;
};

// Calls body(rows, columns) for each part of the cut with which the busiest worker finishes first.
void run_grid(const Gemm& problem, const Team& team, int64_t workers, const TaskLimits& limits,
              const std::function<void(Range, Range)>& body);

}  // namespace jaxcoll::kernels
