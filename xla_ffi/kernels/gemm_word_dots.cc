// GEMM on the AVX-512 loops for a few rows and an (n, k) weight, which it spares the transposing.
#include "kernels/spans.h"
#include "kernels/words.h"

namespace jaxcoll::kernels {

bool gemm_word_dots(const WordLoops& loops, const Gemm& p, const Team& team) {
  constexpr int64_t kMinDepth = 256;  // below which adding up the lanes costs too much
  constexpr int64_t kMaxSpan = 4096;  // bounds the rounding error of a sum
  if (!p.transpose_b || p.m > kMaxWordDotRows || p.k < kMinDepth) return false;
  const auto dots = loops.decoder(p.b.type)->dots;
  if (!dots) return false;
  const std::vector<Span> spans = cut_spans(p, kMaxSpan);
  if (!can_scale_spans(p, spans, kWordDepthUnit)) return false;

  const int64_t stride = padded_stride(round_up(p.k, kWordDepthUnit) / loops.per_word);
  const Scratch<uint32_t> a(p.m * stride);
  const Scratch<Run> runs(std::ssize(spans));
  const Scratch<float> row_factors(p.m * std::ssize(spans));
  decode_spans(loops, p, {0, p.m}, spans, a.data(), stride, row_factors.data());
  for (int64_t s = 0; s < std::ssize(spans); ++s) {
    runs.data()[s] = {spans[s].depth.end, spans[s].b_inner};
  }

  const Scale& scale = p.b.scale;
  const int64_t workers = useful_workers(p, team);
  const int64_t tasks = std::min(workers, ceil_div(p.n, kColumnUnit));
  run_tasks(team, workers, tasks, [&](int64_t task) {
    const Range columns = piece(p.n, kColumnUnit, tasks, task);
    dots({
        .a = a.data(),
        .a_stride = stride,
        .rows = p.m,
        .b = bytes(p.b) + weight_offset(p, 0, columns.begin),
        .b_stride = weight_stride(p),
        .columns = columns.size(),
        .runs = runs.data(),
        .run_count = std::ssize(spans),
        .row_factors = row_factors.data(),
        .scales = scale.values ? scale.values : scales_of(scale, 0),
        .outer = scale.values && scale.outer ? scale.outer + columns.begin : nullptr,
        .c = p.c + columns.begin,
        .c_stride = p.n,
    });
  });
  return true;
}

}  // namespace jaxcoll::kernels
