#include "kernels/gemm_common.h"

namespace jaxcoll::kernels {

std::span<const Run> Runs::cut(Range depth) {
  Run* const runs = runs_.data();
  size_t count = 0;
  int64_t value = inner_ ? inner_[depth.begin] : 0;
  for (int64_t k = depth.begin; inner_ && k < depth.end; ++k) {
    if (inner_[k] == value) continue;
    runs[count++] = {k, value};
    value = inner_[k];
  }
  runs[count++] = {depth.end, value};
  return {runs, count};
}

ColumnFactors::ColumnFactors(const Scale& scale, Range columns, int64_t readable)
    : scale_(scale),
      columns_(columns),
      readable_(readable),
      adjacent_(scale.values && scale.outer && readable == columns.size()) {
  if (!adjacent_) return;
  int64_t gaps = 0;
  for (int64_t j = columns.begin + 1; j < columns.end; ++j) {
    gaps |= scale.outer[j] - scale.outer[j - 1] - 1;
  }
  adjacent_ = gaps == 0;
}

const float* ColumnFactors::at(int64_t inner, float* spare) const {
  if (adjacent_) return scales_of(scale_, columns_.begin) + inner;
  if (!scale_.values || !scale_.outer) {
    std::fill_n(spare, readable_, scales_of(scale_, 0)[inner]);
    return spare;
  }
  const int64_t* const outer = scale_.outer + columns_.begin;
  for (int64_t j = 0; j < columns_.size(); ++j) spare[j] = scale_.values[outer[j] + inner];
  std::fill(spare + columns_.size(), spare + readable_, 0.0f);
  return spare;
}

void decode_a(const Path& path, const Gemm& problem, Range rows, Range depth, float* out,
              int64_t stride) {
  constexpr int64_t kStretch = 4096;  // bounds the list of runs
  const Operand& a = problem.a;
  const Decoder& decoder = path.decoder(a.type);
  Runs cutter(a.scale, std::min(kStretch, depth.size()));
  for (int64_t k = depth.begin; k < depth.end; k += kStretch) {
    const std::span<const Run> runs = cutter.cut({k, std::min(k + kStretch, depth.end)});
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
