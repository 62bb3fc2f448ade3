// GEMM for a few rows, where reading the weight is most of the cost. `a` is decoded once; `b` goes
// from memory to registers, and its scales multiply the sum of each run instead of each element.
#include <cstring>

#include "kernels/gemm_common.h"

namespace jaxcoll::kernels {
namespace {

constexpr int64_t kMaxDecodedA = int64_t{1} << 20;  // floats
constexpr int64_t kColumnUnit = 64;                 // a multiple of every strip's width

struct Streamed {
  const Path& path;
  const Gemm& problem;
  const Decoder& decoder;
  const float* a;
  int64_t a_stride;
};

int64_t strip_width(const Path& path, int64_t m) { return strip_vectors(m) * path.lanes; }

// (k, n) weights: a few rows of `b` at a time, so that each is read in long stretches.
void sweep_strips(const Streamed& s, Range columns) {
  const Gemm& p = s.problem;
  const int64_t kDepth = 8;
  const int64_t size = element_size(p.b);
  const int64_t width = strip_width(s.path, p.m);
  // A ragged last strip reaches back over columns that are already done, into sums of its own.
  const int64_t whole = columns.size() / width * width;
  const Range read = {std::min(columns.begin, columns.end - width), columns.end};
  const int64_t stride = padded_stride(whole + width);
  const Scratch<float> sums(p.m * stride);
  std::fill_n(sums.data(), p.m * stride, 0.0f);
  const Scratch<float> spare(read.size());
  const ColumnFactors column_factors(p.b.scale, read, read.size());
  const float* factors = nullptr;
  int64_t inner = 0;
  Runs cutter(p.b.scale, kDepth);

  Strips work = {};
  work.a_stride = s.a_stride;
  work.b_stride = p.n * size;
  work.sums_stride = stride;
  work.ahead = work.b_stride < 2048 ? 2 * kDepth * work.b_stride : 256;
  for (int64_t k = 0; k < p.k;) {
    for (const Run& run : cutter.cut({k, std::min(k + kDepth, p.k)})) {
      if (!factors || run.inner != inner) factors = column_factors.at(run.inner, spare.data());
      inner = run.inner;
      work.a = s.a + k;
      work.depth = run.end - k;
      const auto multiply = [&](int64_t column, int64_t count, int64_t slot) {
        work.b = bytes(p.b) + k * work.b_stride + column * size;
        work.count = count;
        work.factors = factors + (column - read.begin);
        work.sums = sums.data() + slot;
        s.decoder.strips[p.m - 1](work);
      };
      multiply(columns.begin, whole / width, 0);
      if (whole < columns.size()) multiply(columns.end - width, 1, whole);
      k = run.end;
    }
  }

  const int64_t ragged = columns.size() - whole;
  for (int64_t i = 0; i < p.m; ++i) {
    const float* const row = sums.data() + i * stride;
    float* const out = p.c + i * p.n + columns.begin;
    std::copy_n(row, whole, out);
    std::copy_n(row + whole + width - ragged, ragged, out + whole);
  }
}

// (n, k) weights: dot products, over stretches of K whose part of `a` stays in cache.
void sweep_dots(const Streamed& s, Range columns) {
  const Gemm& p = s.problem;
  const Scale& scale = p.b.scale;
  const int64_t stretches = ceil_div(p.k, 6144 / p.m / 128 * 128);
  const int64_t length = round_up(ceil_div(p.k, stretches), 128);
  Runs cutter(scale, length);

  Dots work = {};
  work.a = s.a;
  work.a_stride = s.a_stride;
  work.b_stride = p.k * element_size(p.b);
  work.b = bytes(p.b) + columns.begin * work.b_stride;
  work.columns = columns.size();
  work.scales = scale.values ? scale.values : scales_of(scale, 0);
  work.outer = scale.values && scale.outer ? scale.outer + columns.begin : nullptr;
  work.c = p.c + columns.begin;
  work.c_stride = p.n;
  work.ahead = 4 * work.b_stride + 0;
  for (int64_t k = 0; k < p.k; k += length) {
    const std::span<const Run> runs = cutter.cut({k, std::min(k + length, p.k)});
    work.begin = k;
    work.runs = runs.data();
    work.run_count = std::ssize(runs);
    work.accumulate = k > 0;
    s.decoder.dots[p.m - 1](work);
  }
}

bool suits(const Path& path, const Gemm& p) {
  if (p.m > 4 || p.m * p.k > kMaxDecodedA) return false;
  // Only an 8-bit type's range is narrow enough to be summed safely before it is scaled.
  const Scale& scale = p.b.scale;
  if (scale.values && element_size(p.b) > 1) return false;
  if (!p.transpose_b) return p.n >= strip_width(path, p.m);
  if (p.k < kMaxPanel) return false;
  return !scale.values || !scale.inner ||
         std::equal(scale.inner + 1, scale.inner + kMaxPanel, scale.inner);
}

}  // namespace

bool gemm_streamed(const Path& path, const Gemm& problem, const Team& team) {
  if (!suits(path, problem)) return false;
  const Decoder& decoder = path.decoder(problem.b.type);
  const int64_t stride = padded_stride(problem.k);
  const Scratch<float> a(problem.m * stride);
  decode_a(path, problem, {0, problem.m}, {0, problem.k}, a.data(), stride);
  for (int64_t i = 0; element_size(problem.b) == 1 && i < problem.m; ++i) {
    if (!path.amplify(a.data() + i * stride, problem.k, decoder.gain)) return false;
  }

  const Streamed s = {path, problem, decoder, a.data(), stride};
  const int64_t workers = useful_workers(problem, team);
  const int64_t max_columns = problem.transpose_b ? problem.n : 4096 / element_size(problem.b);
  const int64_t tasks = std::min(round_up(ceil_div(problem.n, max_columns), workers),
                                 ceil_div(problem.n, kColumnUnit));
  run_tasks(team, workers, tasks, [&](int64_t task) {
    const Range columns = piece(problem.n, kColumnUnit, tasks, task);
    problem.transpose_b ? sweep_dots(s, columns) : sweep_strips(s, columns);
  });
  return true;
}

}  // namespace jaxcoll::kernels
