// GEMM for a few rows, where reading the weight is most of the cost. `a` is decoded once; `b` is
// decoded as it is read, and its scales multiply the sum of each run instead of each element.
#include "kernels/gemm_common.h"

namespace jaxcoll::kernels {
namespace {

constexpr int64_t kMaxDecodedA = int64_t{1} << 20;  // floats

struct Streamed {
  const Path& path;
  const Gemm& problem;
  const Decoder& decoder;
  const float* a;
  int64_t a_stride;
  std::span<const Range> tiles;  // of rows; with two, both have more than two. Slabs make their own
};

int64_t strip_width(const Path& path, const Gemm& p) {
  return strip_vectors(element_size(p.b), p.m) * path.lanes;
}

bool uses_slabs(const Gemm& p) {
  return element_size(p.b) == 1 && !p.transpose_b && p.m >= kMinSlabRows;
}

constexpr int64_t kMaxStripDepth = 128;

// Slabs and wide types read all of these rows side by side. A cache set holds eight, and memory is
// faster with fewer streams.
int64_t strip_depth(const Gemm& p) {
  if (uses_slabs(p)) return p.m <= 8 ? kMaxSlabDepth / 2 : kMaxSlabDepth;
  if (element_size(p.b) == 1) return kMaxStripDepth;
  return weight_stride(p) >= 4096 ? 8 : 16;
}

// (k, n) weights: a few rows of `b` at a time, so that each is read in long stretches.
void sweep_strips(const Streamed& s, Range columns) {
  const Gemm& p = s.problem;
  const int64_t size = element_size(p.b);
  const int64_t width = strip_width(s.path, p);
  const int64_t depth = strip_depth(p);
  // A ragged last strip reaches back over columns that are already done, into sums of its own.
  const int64_t whole = columns.size() / width * width;
  const Range read = {std::min(columns.begin, columns.end - width), columns.end};
  const Scratch<float> sums(p.m * (whole + width));
  std::fill_n(sums.data(), p.m * (whole + width), 0.0f);
  const Scratch<float> spare(read.size());
  const ColumnFactors column_factors(p.b.scale, read);
  const float* factors = nullptr;
  int64_t inner = 0;
  Run room[kMaxStripDepth];

  // A second tile of rows must find the columns still in cache.
  const int64_t step = s.tiles.size() == 1 ? whole : 128;
  Strips work = {};
  work.a_stride = s.a_stride;
  work.b_stride = weight_stride(p);
  work.sums_stride = p.m * width;
  const int64_t partials = size == 1 && !uses_slabs(p) ? p.m * std::max(whole, width) : 0;
  const Scratch<float> partial(partials);
  std::fill_n(partial.data(), partials, 0.0f);
  work.partial = partial.data();
  for (int64_t k = 0; k < p.k;) {
    for (const Run& run : cut_runs(p.b.scale, {k, std::min(k + depth, p.k)}, room)) {
      if (!factors || run.inner != inner) {
        factors = column_factors.at(read, read.size(), run.inner, spare.data());
      }
      inner = run.inner;
      work.depth = run.end - k;
      const auto multiply = [&](int64_t column, int64_t count, int64_t slot) {
        work.b = bytes(p.b) + k * work.b_stride + column * size;
        work.count = count;
        work.factors = factors + (column - read.begin);
        for (const Range& rows : s.tiles) {
          work.a = s.a + rows.begin * s.a_stride + k;
          work.sums = sums.data() + slot * p.m + rows.begin * width;
          if (uses_slabs(p)) {
            s.decoder.slab(work, rows.size());
          } else {
            s.decoder.strips.loops[rows.size() - 1](work);
          }
        }
      };
      for (int64_t j = 0; j < whole; j += step) {
        multiply(columns.begin + j, std::min(step, whole - j) / width, j);
      }
      if (whole < columns.size()) multiply(columns.end - width, 1, whole);
      k = run.end;
    }
  }

  for (int64_t j = 0; j < columns.size(); j += width) {
    const int64_t fresh = std::min(width, columns.size() - j);
    for (int64_t i = 0; i < p.m; ++i) {
      std::copy_n(sums.data() + j * p.m + (i + 1) * width - fresh, fresh,
                  p.c + i * p.n + columns.begin + j);
    }
  }
}

// (n, k) weights: dot products, over stretches of K whose part of `a` stays in cache.
void sweep_dots(const Streamed& s, Range columns) {
  const Gemm& p = s.problem;
  const Scale& scale = p.b.scale;
  const int64_t stretches = ceil_div(p.k, kMaxDotDepth);
  const int64_t length = round_up(ceil_div(p.k, stretches), 128);
  const Scratch<Run> room(length);

  const int64_t step = s.tiles.size() == 1 ? columns.size() : 6;
  Dots work = {};
  work.a_stride = s.a_stride;
  work.b_stride = weight_stride(p);
  work.scales = scale.values ? scale.values : scales_of(scale, 0);
  work.c_stride = p.n;
  work.ahead = (element_size(p.b) == 1 ? 8 : 4) * work.b_stride;
  for (int64_t k = 0; k < p.k; k += length) {
    const std::span<const Run> runs = cut_runs(scale, {k, std::min(k + length, p.k)}, room.data());
    work.begin = k;
    work.runs = runs.data();
    work.run_count = std::ssize(runs);
    work.accumulate = k > 0;
    for (int64_t j = columns.begin; j < columns.end; j += step) {
      work.b = bytes(p.b) + j * work.b_stride;
      work.columns = std::min(step, columns.end - j);
      work.outer = scale.values && scale.outer ? scale.outer + j : nullptr;
      for (const Range& rows : s.tiles) {
        work.a = s.a + rows.begin * s.a_stride;
        work.c = p.c + rows.begin * p.n + j;
        s.decoder.dots.loops[rows.size() - 1](work);
      }
    }
  }
}

// With more rows, it is faster to pack `b`. f32 is costly to pack and free to read twice.
int64_t max_rows(const Gemm& p) {
  if (p.b.type == DType::kF32) return 10;
  return element_size(p.b) == 1 && !p.transpose_b ? kMaxSlabRows : kTileRows;
}

bool suits(const Path& path, const Gemm& p) {
  if (p.m > max_rows(p) || p.m * p.k > kMaxDecodedA || !can_scale_sums(p.b)) return false;
  const Scale& scale = p.b.scale;
  if (!p.transpose_b) return p.n >= strip_width(path, p);
  // The last step of a run reaches back by up to a panel.
  if (p.k < kMaxPanel) return false;
  return !scale.values || !scale.inner ||
         std::equal(scale.inner + 1, scale.inner + kMaxPanel, scale.inner);
}

}  // namespace

bool gemm_streamed(const Path& path, const Gemm& problem, const Team& team) {
  if (!suits(path, problem)) return false;
  const Decoder& decoder = path.decoder(problem.b.type);
  const int64_t stride = padded_stride(problem.k);
  // Slabs read whole steps from wherever a run starts.
  const Scratch<float> a(problem.m * stride + kTileStep);
  decode_a(path, problem, {0, problem.m}, {0, problem.k}, a.data(), stride);
  const float gain = uses_slabs(problem) ? decoder.compact_gain : decoder.streamed_gain;
  for (int64_t i = 0; element_size(problem.b) == 1 && i < problem.m; ++i) {
    if (!path.amplify(a.data() + i * stride, problem.k, gain)) return false;
  }

  const int64_t half = problem.m <= kTileRows || uses_slabs(problem) ? problem.m : problem.m / 2;
  const Range tiles[] = {{0, half}, {half, problem.m}};
  const size_t tile_count = half < problem.m ? 2 : 1;
  const Streamed s = {path, problem, decoder, a.data(), stride, {tiles, tile_count}};
  const int64_t workers = useful_workers(problem, team);
  // Strips keep their sums in the L2 cache. Parts of rows are slower to read than whole ones.
  const int64_t max_strip_columns = 65536 / problem.m;
  const int64_t max_columns = problem.transpose_b ? problem.n : max_strip_columns;
  const int64_t tasks = std::min(round_up(ceil_div(problem.n, max_columns), workers),
                                 ceil_div(problem.n, kColumnUnit));
  run_tasks(team, workers, tasks, [&](int64_t task) {
    const Range columns = piece(problem.n, kColumnUnit, tasks, task);
    (problem.transpose_b ? sweep_dots : sweep_strips)(s, columns);
  });
  return true;
}

}  // namespace jaxcoll::kernels
