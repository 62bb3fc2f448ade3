#include "cpu/ops/scales.h"

#include <algorithm>

namespace jaxcoll {
namespace {

// What each index along one dimension adds to the position of its scale.
std::vector<int64_t> offsets_along(const ScaledArray& operand, size_t dimension, int shards) {
  const ScaleAxis axis = operand.axis(dimension);
  std::vector<int64_t> offsets;
  offsets.reserve(axis.size * shards);
  for (int shard = 0; shard < shards; ++shard) {
    const size_t base = shard * operand.scale.elements();
    for (size_t first = 0; first < axis.size; first += axis.block) {
      const auto offset = static_cast<int64_t>(base + axis.offset(first));
      for (size_t i = std::min(axis.block, axis.size - first); i > 0; --i)
        offsets.push_back(offset);
    }
  }
  return offsets;
}

}  // namespace

ScaleMap::ScaleMap(const ScaledArray& operand, size_t k_dimension, size_t gathered, int ranks) {
  if (operand.scale.data == nullptr) return;
  const auto shards = [&](size_t d) { return d == gathered ? ranks : 1; };
  const auto varies = [&](size_t d) { return operand.scale.dims[d] > 1 || shards(d) > 1; };
  if (varies(k_dimension)) inner_ = offsets_along(operand, k_dimension, shards(k_dimension));

  std::vector<size_t> others;
  for (size_t d = 0; d < operand.values.dims.size(); ++d) {
    if (d != k_dimension) others.push_back(d);
  }
  if (std::ranges::none_of(others, varies)) return;
  outer_ = offsets_along(operand, others.back(), shards(others.back()));
  for (others.pop_back(); !others.empty(); others.pop_back()) {
    std::vector<int64_t> expanded;
    for (const int64_t major : offsets_along(operand, others.back(), shards(others.back()))) {
      for (const int64_t minor : outer_) expanded.push_back(major + minor);
    }
    outer_ = std::move(expanded);
  }
}

Scale ScaleMap::over(const float* values, size_t first) const {
  return {values, outer_.empty() ? nullptr : outer_.data() + first,
          inner_.empty() ? nullptr : inner_.data()};
}

}  // namespace jaxcoll
