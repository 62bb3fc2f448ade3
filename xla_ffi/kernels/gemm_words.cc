// GEMM on the AVX-512 loops. Operands are multiplied unscaled, and both scales multiply the sum
// over each stretch of K that shares them. A task owns a block of `c` and adds to it in place.
#include <vector>

#include "kernels/gemm_blocks.h"
#include "kernels/spans.h"
#include "kernels/words.h"

namespace jaxcoll::kernels {
namespace {

// Depends on the problem alone, because it decides how sums are rounded.
struct WordPlan {
  Blocking blocking;
  int64_t panel_depth;  // divides a block's
  std::vector<Span> spans;
};

WordPlan make_plan(const WordLoops& loops, const Gemm& p) {
  if (p.m > 96) {
    const int64_t depth = 512 * loops.per_word;
    return {{depth, kWordColumns, 1}, depth, cut_spans(p, depth)};
  }
  // With fewer rows, a panel stays in the L1 cache, and 64 KiB of `b` are fetched ahead into the
  // L2.
  constexpr int64_t kDepth = 128;
  const int64_t elements = 65536 / element_size(p.b);
  Blocking blocking = {kDepth, elements / kDepth, 1};
  if (p.transpose_b) {
    const int64_t depth = elements / kWordColumns;
    const int64_t stretch = 65536 * loops.per_word / (p.m + 4);  // about 256 KiB of `a`
    blocking = {depth, kWordColumns, ceil_div(stretch, depth)};
  }
  return {blocking, kDepth, cut_spans(p, kDepth)};
}

// The AVX2 loops have narrower panels, and need not transpose a weight for a few rows.
bool is_worth_words(const WordLoops& loops, const Gemm& p) {
  if (p.n * loops.per_word < kWordColumns) return false;
  if (loops.per_word == 2) return !p.transpose_b || p.m > 2;
  return p.m > (p.transpose_b ? 10 : 2);
}

class WordTask {
 public:
  WordTask(const WordLoops& loops, const Gemm& problem, const WordPlan& plan, Range rows,
           Range columns)
      : loops_(loops),
        problem_(problem),
        plan_(plan),
        b_decoder_(*loops.decoder(problem.b.type)),
        rows_(rows),
        a_stride_(padded_stride(words(plan.blocking.blocks * plan.blocking.depth))),
        walk_(problem, plan.blocking, columns),
        column_factors_(problem.b.scale, columns),
        a_(rows.size() * a_stride_),
        panel_(words(plan.panel_depth) * kWordColumns) {}

  void run() {
    walk_.run([this](Range stretch) { prepare(stretch); },
              [this](const WeightBlock& block) { multiply(block); });
  }

 private:
  std::span<const Span> spans_in(Range depth) const {
    const auto begin_of = [](const Span& span) { return span.depth.begin; };
    return {std::ranges::lower_bound(plan_.spans, depth.begin, {}, begin_of),
            std::ranges::lower_bound(plan_.spans, depth.end, {}, begin_of)};
  }

  // Does what all columns share.
  void prepare(Range stretch) {
    stretch_spans_ = spans_in(stretch);
    row_factors_.resize(stretch_spans_.size() * rows_.size());
    decode_spans(loops_, problem_, rows_, stretch_spans_, a_.data(), a_stride_,
                 row_factors_.data());
  }

  void multiply(const WeightBlock& block) {
    // Memory keeps up only if each panel fetches its own share of the next block.
    const int64_t panels = ceil_div(block.columns.size(), kWordColumns) *
                           ceil_div(block.depth.size(), plan_.panel_depth);
    const int64_t share = ceil_div(block.next.count, panels);
    const int64_t* const last_line = block.next.offsets + block.next.count;
    Prefetch ahead = block.next;
    ahead.count = 0;
    for (int64_t j = block.columns.begin; j < block.columns.end; j += kWordColumns) {
      for (int64_t k = block.depth.begin; k < block.depth.end; k += plan_.panel_depth) {
        ahead.count = std::min(ahead.count + share, last_line - ahead.offsets);
        multiply_panel({k, std::min(k + plan_.panel_depth, block.depth.end)},
                       {j, std::min(j + kWordColumns, block.columns.end)}, ahead);
      }
    }
  }

  void multiply_panel(Range depth, Range columns, Prefetch& ahead) {
    const Gemm& p = problem_;
    if (p.transpose_b) {
      Prefetch nothing;  // a second tile gives the multiplies time to fetch everything
      b_decoder_.transposed_panel(part_of_b(depth, columns),
                                  rows_.size() <= kTileRows ? ahead : nothing);
    }
    alignas(kCacheLine) float spare[kWordColumns];
    for (const Span& span : spans_in(depth)) {
      const int64_t k = span.depth.begin;
      const WordProduct work = {
          .a = a_.data() + words(k - stretch_spans_.front().depth.begin),
          .a_stride = a_stride_,
          .rows = rows_.size(),
          .panel = panel_.data() + (p.transpose_b ? words(k - depth.begin) * kWordColumns : 0),
          .steps = words(span.depth.size()),
          .columns = columns.size(),
          .row_factors = row_factors_.data() + (&span - stretch_spans_.data()) * rows_.size(),
          .column_factors = column_factors_.at(columns, kWordColumns, span.b_inner, spare),
          .c = p.c + rows_.begin * p.n + columns.begin,
          .c_stride = p.n,
          .accumulate = k > 0,
      };
      if (p.transpose_b) {
        loops_.multiply(work, ahead);
      } else {
        b_decoder_.multiply(work, part_of_b(span.depth, columns), ahead);
      }
    }
  }

  WordPanel part_of_b(Range depth, Range columns) const {
    return {bytes(problem_.b) + weight_offset(problem_, depth.begin, columns.begin),
            weight_stride(problem_), depth.size(), columns.size(), panel_.data()};
  }

  int64_t words(int64_t depth) const { return loops_.per_word == 2 ? ceil_div(depth, 2) : depth; }

  const WordLoops& loops_;
  const Gemm& problem_;
  const WordPlan& plan_;
  const WordDecoder& b_decoder_;
  const Range rows_;
  const int64_t a_stride_;
  const BlockWalk walk_;
  const ColumnFactors column_factors_;
  Scratch<uint32_t> a_;  // of a stretch
  Scratch<uint32_t> panel_;
  std::span<const Span> stretch_spans_;
  std::vector<float> row_factors_;  // by span of the stretch, and by row
};

}  // namespace

bool gemm_words(const WordLoops& loops, const Gemm& problem, const Team& team) {
  if (!is_worth_words(loops, problem)) return false;
  const WordPlan plan = make_plan(loops, problem);
  if (!can_scale_spans(problem, plan.spans, loops.per_word)) return false;
  const int64_t workers = useful_workers(problem, team);
  const TaskLimits limits = {
      .min_rows = kTileRows,
      .max_rows = 264,  // half a MiB of decoded `a`
      .max_columns = std::max<int64_t>(2048, (1 << 19) / problem.m),
  };
  run_grid(problem, team, workers, limits,
           [&](Range rows, Range columns) { WordTask(loops, problem, plan, rows, columns).run(); });
  return true;
}

}  // namespace jaxcoll::kernels
