#include "kernels/gemm_common.h"

namespace jaxcoll::kernels {

std::span<const Run> cut_runs(const Scale& scale, Range depth, Run* out) {
  const int64_t* const inner = scale.values ? scale.inner : nullptr;
  size_t count = 0;
  int64_t value = inner ? inner[depth.begin] : 0;
  for (int64_t k = depth.begin; inner && k < depth.end; ++k) {
    if (inner[k] == value) continue;
    out[count++] = {k, value};
    value = inner[k];
  }
  out[count++] = {depth.end, value};
  return {out, count};
}

ColumnFactors::ColumnFactors(const Scale& scale, Range all_columns) : scale_(scale) {
  if (!scale.values || !scale.outer || all_columns.size() < 2) return;
  const int64_t* const outer = scale.outer + all_columns.begin;
  int64_t gaps = 0;
  for (int64_t j = 1; j < all_columns.size(); ++j) gaps |= outer[j] - outer[j - 1] - 1;
  are_adjacent_ = gaps == 0;
  are_sorted_ = are_adjacent_ || std::is_sorted(outer, outer + all_columns.size());
}

const float* ColumnFactors::at(Range columns, int64_t readable, int64_t inner, float* spare) const {
  if (are_adjacent_ && readable == columns.size()) return scales_of(scale_, columns.begin) + inner;
  if (!scale_.values || !scale_.outer ||
      (are_sorted_ && scale_.outer[columns.begin] == scale_.outer[columns.end - 1])) {
    std::fill_n(spare, readable, scales_of(scale_, columns.begin)[inner]);
    return spare;
  }
  const int64_t* const outer = scale_.outer + columns.begin;
  for (int64_t j = 0; j < columns.size(); ++j) spare[j] = scale_.values[outer[j] + inner];
  std::fill(spare + columns.size(), spare + readable, 0.0f);
  return spare;
}

void decode_a(const Path& path, const Gemm& problem, Range rows, Range depth, float* out,
              int64_t stride) {
  constexpr int64_t kStretch = 4096;  // bounds the list of runs
  const Operand& a = problem.a;
  const Decoder& decoder = path.decoder(a.type);
  const Scratch<Run> room(std::min(kStretch, depth.size()));
  for (int64_t k = depth.begin; k < depth.end; k += kStretch) {
    const std::span<const Run> runs =
        cut_runs(a.scale, {k, std::min(k + kStretch, depth.end)}, room.data());
    for (int64_t i = rows.begin; i < rows.end; ++i) {
      decoder.row(bytes(a) + i * problem.k * element_size(a), k, runs.data(), std::ssize(runs),
                  scales_of(a.scale, i), out + (i - rows.begin) * stride + (k - depth.begin));
    }
  }
}

int64_t useful_workers(const Gemm& problem, const Team& team) {
  // About 40 us of multiply-adds. Reading a weight costs as much as a few rows of them.
  constexpr double kWorkerShare = 2e6;
  const double work = static_cast<double>(problem.m + 3) * static_cast<double>(problem.n) *
                      static_cast<double>(problem.k);
  return static_cast<int64_t>(std::max(1.0, std::min<double>(work / kWorkerShare, team.size)));
}

}  // namespace jaxcoll::kernels
