#include "cpu/ops/scales.h"

#include <algorithm>

namespace jaxcoll {
namespace {

// What each index along one dimension adds to the position of its scale.
std::vector<int64_t> offsets_along(const ScaledArray& operand, size_t dimension, int shards) {
  const int64_t size = operand.values.dims[dimension];
  std::vector<int64_t> offsets;
  if (size == 0) return offsets;
  offsets.reserve(size * shards);
  const int64_t given = operand.blocks[dimension];
  const int64_t block = given > 0 ? given : size / operand.scale.dims[dimension];
  const auto stride =
      static_cast<int64_t>(operand.scale.elements(dimension + 1, operand.scale.dims.size()));
  for (int shard = 0; shard < shards; ++shard) {
    auto offset = static_cast<int64_t>(shard * operand.scale.elements());
    for (int64_t left = size; left > 0; offset += stride) {
      for (int64_t i = std::min(block, left); i > 0; --i, --left) offsets.push_back(offset);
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
