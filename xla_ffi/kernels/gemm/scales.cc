#include "kernels/gemm/scales.h"

#include <algorithm>

namespace jaxcoll::kernels {

Stretches Stretches::over(Range depth) const {
  if (depth.begin <= first->depth.begin && end()[-1].depth.end <= depth.end) return *this;
  const Stretch* const from = std::partition_point(
      begin(), end(), [&](const Stretch& s) { return s.depth.end <= depth.begin; });
  const Stretch* const to = std::partition_point(
      from, end(), [&](const Stretch& s) { return s.depth.begin < depth.end; });
  return {from, to - from};
}

void list_row_factors(const Scale& scale, Range rows, Stretches stretches, int64_t stride,
                      float* out) {
  for (int64_t i = 0; i < rows.size(); ++i) {
    const float* const scales = scales_of(scale, rows.begin + i);
    for (int64_t s = 0; s < stretches.count; ++s) {
      out[s * stride + i] = scales[stretches.first[s].a_inner];
    }
  }
}

ColumnOrder column_order(const Gemm& p) {
  const int64_t* const outer = p.b.scale.values ? p.b.scale.outer : nullptr;
  if (!outer) return ColumnOrder::kSorted;
  int64_t gaps = 0;
  int64_t steps = 0;
  for (int64_t j = 1; j < p.n; ++j) {
    gaps |= outer[j] - outer[j - 1] - 1;
    steps |= outer[j] - outer[j - 1];
  }
  return gaps == 0 ? ColumnOrder::kAdjacent : steps >= 0 ? ColumnOrder::kSorted : ColumnOrder::kAny;
}

ColumnFactors::ColumnFactors(const Scale& scale, ColumnOrder order, Range columns, int64_t readable)
    : scale_(scale), order_(order), columns_(columns), readable_(readable) {}

ColumnFactors::~ColumnFactors() = default;

const float* const* ColumnFactors::of_each(Stretches stretches) {
  const int64_t floats = round_up(stretches.count * readable_, 2);
  auto* const spare = spare_.reserve<float>(floats + 2 * stretches.count);
  auto* const table = reinterpret_cast<const float**>(spare + floats);
  for (int64_t s = 0; s < stretches.count; ++s) {
    const int64_t inner = stretches.first[s].b_inner;
    const bool repeats = s > 0 && inner == stretches.first[s - 1].b_inner;
    table[s] = repeats ? table[s - 1] : gather(inner, spare + s * readable_);
  }
  last_ = nullptr;
  return table;
}

const float* ColumnFactors::gather(int64_t inner, float* spare) const {
  const float* const first = scales_of(scale_, columns_.begin) + inner;
  if (order_ == ColumnOrder::kAdjacent && readable_ == columns_.size()) return first;
  if (order_ == ColumnOrder::kSorted && first == scales_of(scale_, columns_.end - 1) + inner) {
    std::fill_n(spare, readable_, *first);
    return spare;
  }
  const int64_t* const outer = scale_.outer + columns_.begin;
  for (int64_t j = 0; j < columns_.size(); ++j) spare[j] = scale_.values[outer[j] + inner];
  std::fill(spare + columns_.size(), spare + readable_, 0.0f);
  return spare;
}

}  // namespace jaxcoll::kernels
