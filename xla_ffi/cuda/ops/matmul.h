// What surrounds the GEMMs of matmul + reduce-scatter: packing, scaling, sending and summing.
#pragma once

#include "cuda/device/link.h"
#include "cuda/device/numbers.h"
#include "cuda/planner.h"

namespace jaxcoll::gpu {

// Brings one operand into the form that the GEMM takes: `parts` matrices of `padded_rows` rows,
// each row `padded_k` long and padded with zeros. A row of `b` is a column of the product.
struct Pack {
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
  std::byte* packed;  // null: the operand has that form already
  DType packed_type;
  float* factors;  // for each padded row: its scale, or 1 where that varies along K

  constexpr bool scales_values() const { return scale != nullptr && k.block < k.size; }
};

// One destination's part of a product, as the GEMM left it.
struct Chunk {
  const float* values;
  const float* row_factors;
  const float* column_factors;
  size_t rows;
  size_t stride;  // a multiple of 16

  constexpr size_t elements() const { return rows * stride; }
};

// Scales a chunk and sends it to one rank, while taking in that of another.
struct Shift {
  size_t tile;
  Chunk chunk;
  int to;
  int from;
  float* received;
  const int32_t* num_rows;  // or null
};

// Sums the chunks in rank order, and applies the bias, the scale and the cast.
struct Conclude {
  Chunk own;
  const float* received;  // a chunk for each other rank, in rank order
  size_t columns;
  float divisor;
  const float* bias;          // or null
  const float* result_scale;  // or null
  const int32_t* num_rows;    // or null
  size_t capacity;            // the first dimension of `a`
  Pieces partial;             // how the whole f32 product is cut
  std::byte* out;
  DType type;
};

template <>
inline constexpr size_t kWorkspaceArrays<MatmulReduceScatter> = 4;

template <>
struct StepsOf<MatmulReduceScatter> : Steps<Pack, Shift, Conclude> {};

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
  const size_t rows = step.parts * step.padded_rows;
  for (size_t padded = grid_lane(team); padded < rows; padded += grid_lanes(team)) {
    size_t row = 0;
    const bool has_factor = step.scale != nullptr && step.k.size > 0 && !step.scales_values() &&
                            source_row(step, padded, row);
    step.factors[padded] = has_factor ? *scales_of(step, row) : 1;
  }
  if (step.packed == nullptr) return;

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

using Floats = Vector<float, 4>;

// Four elements of one row, from element `at` on.
JAXCOLL_DEVICE inline Floats scaled(const Chunk& chunk, size_t at) {
  Floats four = *reinterpret_cast<const Floats*>(chunk.values + at);
  const float row_factor = chunk.row_factors[at / chunk.stride];
  const float* column_factors = chunk.column_factors + at % chunk.stride;
  JAXCOLL_UNROLL
  for (int i = 0; i < 4; ++i) four.at[i] = four.at[i] * row_factor * column_factors[i];
  return four;
}

struct ShiftFlow {
  Lanes lanes;
  const Call& call;
  const Shift& step;

  JAXCOLL_DEVICE size_t bytes() const { return step.chunk.elements() * sizeof(float); }
  JAXCOLL_DEVICE size_t sends(int peer) const { return peer == step.to ? bytes() : 0; }
  JAXCOLL_DEVICE size_t receives(int peer) const { return peer == step.from ? bytes() : 0; }

  JAXCOLL_DEVICE uint64_t value(int) const {
    return step.num_rows != nullptr ? static_cast<int64_t>(*step.num_rows) : 0;
  }

  JAXCOLL_DEVICE bool agrees(int peer, uint64_t theirs) const {
    const auto ours = static_cast<int64_t>(value(peer));
    return passes(call, check_same_num_rows(peer, static_cast<int64_t>(theirs), ours));
  }

  JAXCOLL_DEVICE void push(int, size_t begin, size_t count, std::byte* to) const {
    for (size_t i = lanes.index; i < count / sizeof(Floats); i += lanes.count) {
      reinterpret_cast<Floats*>(to)[i] = scaled(step.chunk, begin / sizeof(float) + 4 * i);
    }
  }

  JAXCOLL_DEVICE void take(const Link& link, size_t begin) const {
    const size_t count = in_tile(bytes(), begin, step.tile);
    if (count == 0) return;
    copy(lanes, Flat{reinterpret_cast<std::byte*>(step.received) + begin},
         Flat{link.inbox(step.from)}, count);
  }
};

template <typename Team>
JAXCOLL_DEVICE void perform(const Team& team, const Call& call, const Shift& step) {
  relay(team, call, bit(step.to) | bit(step.from), step.tile,
        ShiftFlow{of_block(team), call, step});
}

JAXCOLL_DEVICE inline Floats sum_in_rank_order(const Call& call, const Conclude& step, size_t at) {
  Floats total{};
  for (int peer = 0; peer < call.ranks; ++peer) {
    const size_t other = peer - (peer > call.rank ? 1 : 0);
    const Floats part =
        peer == call.rank
            ? scaled(step.own, at)
            : *reinterpret_cast<const Floats*>(step.received + other * step.own.elements() + at);
    JAXCOLL_UNROLL
    for (int i = 0; i < 4; ++i) total.at[i] = peer == 0 ? part.at[i] : total.at[i] + part.at[i];
  }
  return total;
}

template <typename Team>
JAXCOLL_DEVICE void perform(const Team& team, const Call& call, const Conclude& step) {
  size_t live = step.own.rows * step.columns;  // elements of the result that are not forced to zero
  if (step.num_rows != nullptr) {
    if (!passes(call, check_num_rows(*step.num_rows, static_cast<int64_t>(step.capacity)))) return;
    const size_t valid = live > 0 ? step.partial.bytes() / step.capacity * *step.num_rows : 0;
    live = step.partial.bytes_before(call.rank, valid) / sizeof(float);
  }
  const float scale = step.result_scale != nullptr ? *step.result_scale : 1;
  for (size_t at = 4 * grid_lane(team); at < step.own.elements(); at += 4 * grid_lanes(team)) {
    const Floats total = sum_in_rank_order(call, step, at);
    const size_t row = at / step.own.stride;
    const size_t first = at % step.own.stride;
    JAXCOLL_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (first + i >= step.columns) break;
      float value = total.at[i] / step.divisor;
      if (step.bias != nullptr) value += step.bias[first + i];
      const size_t index = row * step.columns + first + i;
      write_float(step.type, step.out, index, index < live ? value * scale : 0);
    }
  }
}

// In plan_matmul.cc.
void plan_op(const Planner& planner, const MatmulReduceScatter& request);

}  // namespace jaxcoll::gpu
