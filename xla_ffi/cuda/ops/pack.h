// Brings a matmul's operand, and its scales, into the form that the GEMM takes.
#pragma once

#include "cuda/device/copy.h"
#include "cuda/device/numbers.h"
#include "cuda/planner.h"

namespace jaxcoll::gpu {

inline constexpr size_t kScaleBlock = 128;

// The values become `parts` matrices of `padded_rows` rows, each row `padded_k` long and padded
// with zeros. A row of `b` is a column of the product.
//
// Each GEMM takes `gemm_rows` of those rows, and has its scales `scale_step` after the last one's:
//   kTensor          one
//   kAfter, kOuter   [row]
//   kVector128       [block of K][row]
//   kBlock128        [block of rows][block of K, padded to a multiple of 4]
struct Pack {
  static constexpr bool kRunsAlways = true;

  const std::byte* values;
  DType type;
  size_t row_stride;  // in elements
  size_t k_stride;
  const float* scale;  // or null
  ScaleAxis k;
  ScaleAxis dims[kMaxDims];  // those that make up the rows
  int dim_count;

  size_t parts;
  size_t run;  // consecutive rows that belong to one part
  size_t rows;
  size_t padded_rows;
  size_t padded_k;
  std::byte* packed;  // null: the values have that form already
  DType packed_type;

  Scaling scaling;
  size_t gemm_rows;
  size_t scale_step;
  float* scales;  // null: none are needed, or `scale` has that form already

  // Such scales cannot wait until after the sum, so they go into the values.
  constexpr bool scales_values() const {
    return scaling == Scaling::kAfter && scale != nullptr && k.block < k.size;
  }
  constexpr size_t k_blocks() const { return divide_up(padded_k, kScaleBlock); }
  constexpr size_t scale_count() const { return parts * padded_rows / gemm_rows * scale_step; }
};

// The operand's row that a padded row holds. Returns false for padding.
JAXCOLL_DEVICE inline bool source_row(const Pack& step, size_t padded, size_t& row) {
  const size_t part = padded / step.padded_rows;
  const size_t index = padded % step.padded_rows;
  if (index >= step.rows) return false;
  row = (index / step.run * step.parts + part) * step.run + index % step.run;
  return true;
}

JAXCOLL_DEVICE inline const float* scales_of(const Pack& step, size_t row) {
  const float* scale = step.scale;
  for (int d = step.dim_count - 1; d >= 0; --d) {
    scale += step.dims[d].offset(row % step.dims[d].size);
    row /= step.dims[d].size;
  }
  return scale;
}

JAXCOLL_DEVICE inline float scale_at(const Pack& step, size_t index) {
  size_t within = index % step.scale_step;  // becomes a row of the GEMM
  size_t k = 0;
  if (step.scaling == Scaling::kVector128) {
    k = within / step.gemm_rows * kScaleBlock;
    within %= step.gemm_rows;
  } else if (step.scaling == Scaling::kBlock128) {
    const size_t across = round_up(step.k_blocks(), 4);
    k = within % across * kScaleBlock;
    within = within / across * kScaleBlock;
  }
  size_t row = 0;
  const bool exists = step.scale != nullptr && k < step.k.size && within < step.gemm_rows &&
                      source_row(step, index / step.scale_step * step.gemm_rows + within, row);
  return exists ? scales_of(step, row)[step.k.offset(k)] : 1;
}

inline constexpr int kPackWidth = 16;  // elements that one lane packs at a time

// Transposes 8-bit values without decoding them, and stores them at once.
JAXCOLL_DEVICE inline void pack_bytes(const Pack& step, const std::byte* row, size_t first,
                                      size_t end, std::byte* to) {
  Vector<std::byte, kPackWidth> unit{};
  JAXCOLL_UNROLL
  for (int i = 0; i < kPackWidth; ++i) {
    if (first + i < end) unit.at[i] = row[(first + i) * step.k_stride];
  }
  *reinterpret_cast<decltype(unit)*>(to) = unit;
}

template <typename Team>
JAXCOLL_DEVICE void perform(const Team& team, const Call&, const Pack& step) {
  const size_t scale_count = step.scales != nullptr ? step.scale_count() : 0;
  for (size_t i = grid_lane(team); i < scale_count; i += grid_lanes(team)) {
    step.scales[i] = scale_at(step, i);
  }
  if (step.packed == nullptr) return;

  const size_t rows = step.parts * step.padded_rows;
  const size_t across = step.padded_k / kPackWidth;
  for (size_t unit = grid_lane(team); unit < rows * across; unit += grid_lanes(team)) {
    // Neighbouring lanes read neighbouring addresses.
    const size_t padded = step.k_stride == 1 ? unit / across : unit % rows;
    const size_t first = (step.k_stride == 1 ? unit % across : unit / rows) * kPackWidth;
    const size_t at = padded * step.padded_k + first;
    size_t row = 0;
    const size_t end = source_row(step, padded, row) ? step.k.size : 0;
    if (size_of(step.packed_type) == 1) {
      pack_bytes(step, step.values + row * step.row_stride, first, end, step.packed + at);
      continue;
    }
    const float* scales = step.scales_values() ? scales_of(step, row) : nullptr;
    JAXCOLL_KEEP_LOOP
    for (size_t k = first; k < first + kPackWidth; ++k) {
      float value = 0;
      if (k < end) {
        value = read_float(step.type, step.values, row * step.row_stride + k * step.k_stride);
        if (scales != nullptr) value *= scales[step.k.offset(k)];
      }
      write_float(step.packed_type, step.packed, at + k - first, value);
    }
  }
}

}  // namespace jaxcoll::gpu
