#include "kernels/quantize/quantize.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "kernels/paths.h"
#include "kernels/quantize/loops.h"

namespace jaxcoll {
namespace {

constexpr int64_t kElementsWorthAThread = int64_t{128} << 10;
// Wide enough for the prefetcher to follow each row, and narrow enough to stay in cache.
constexpr int64_t kColumnsAtATime = 512;

float scale_for(int32_t largest, DType to) {
  if (largest == 0) return 1;
  const float top = to == DType::kF8E4M3FN ? 448 : to == DType::kF8E5M2 ? 57344 : 127;
  const float scale = std::bit_cast<float>(largest) / top;
  return scale < std::numeric_limits<float>::min() ? std::numeric_limits<float>::min() : scale;
}

kernels::RowPart part_of(const Quantization& job, int64_t row, int64_t column, int64_t count) {
  const std::byte* const in = job.in + (row * job.columns + column) * size_of(job.from);
  return {in, job.from, count, !job.by_columns};
}

// A row is still in cache when it is read the second time.
void quantize_rows(const Quantization& job, int64_t begin, int64_t end) {
  const kernels::QuantizeLoops& loops = *kernels::current_path().quantize;
  for (int64_t row = begin; row < end; ++row) {
    const kernels::RowPart part = part_of(job, row, 0, job.columns);
    int32_t largest = 0;
    loops.raise_maxima(part, &largest);
    job.scales[row] = scale_for(largest, job.to);
    const float factor = 1 / job.scales[row];
    loops.encode(part, &factor, job.to, job.values + row * job.columns);
  }
}

void quantize_columns(const Quantization& job, int64_t begin, int64_t end) {
  const kernels::QuantizeLoops& loops = *kernels::current_path().quantize;
  for (int64_t first = begin; first < end; first += kColumnsAtATime) {
    const int64_t count = std::min(kColumnsAtATime, end - first);
    int32_t maxima[kColumnsAtATime] = {};
    for (int64_t row = 0; row < job.rows; ++row) {
      loops.raise_maxima(part_of(job, row, first, count), maxima);
    }
    float factors[kColumnsAtATime];
    for (int64_t i = 0; i < count; ++i) {
      job.scales[first + i] = scale_for(maxima[i], job.to);
      factors[i] = 1 / job.scales[first + i];
    }
    for (int64_t row = 0; row < job.rows; ++row) {
      loops.encode(part_of(job, row, first, count), factors, job.to,
                   job.values + row * job.columns + first);
    }
  }
}

}  // namespace

bool can_quantize(DType from, DType to) {
  return (from == DType::kF32 || from == DType::kBF16 || from == DType::kF16) &&
         (to == DType::kF8E4M3FN || to == DType::kF8E5M2 || to == DType::kS8);
}

void quantize(const Quantization& job, const Team& team) {
  const auto run = job.by_columns ? quantize_columns : quantize_rows;
  const int64_t count = job.by_columns ? job.columns : job.rows;
  if (team.size == 1 || job.rows * job.columns < 2 * kElementsWorthAThread) {
    return run(job, 0, count);
  }
  const int64_t step = job.by_columns ? kColumnsAtATime : kElementsWorthAThread / job.columns + 1;
  team.run((count + step - 1) / step, [&](int64_t task, int /*worker*/) {
    run(job, task * step, std::min(count, (task + 1) * step));
  });
}

}  // namespace jaxcoll
