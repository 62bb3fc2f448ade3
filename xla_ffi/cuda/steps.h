// The kernels' arguments. An op is a short list of steps on one stream.
#pragma once

#include <variant>

#include "cuda/state.h"
#include "protocol/requests.h"

namespace jaxcoll::gpu {

struct Fill {
  std::byte* data;
  size_t bytes;
  bool is_poison;  // all ones, and only if the launch has failed; otherwise zeros
};

// Fails the launch if values[0] is not zero, or if there are no values.
struct Raise {
  const int32_t* values;
  size_t count;
  int32_t* zero;
};

// Pieces of an array that may end early, as the shares of an all-reduce do.
struct Share {
  Pieces pieces;
  size_t limit;

  constexpr size_t bytes(int rank) const { return pieces.bytes_before(rank, limit); }
};

// In the steps that talk to peers, block b carries tiles b, b + blocks, ... of each piece.
struct Move {
  size_t tile;
  Share send;
  Share recv;
  Mask to;
  Mask from;
};

struct Fold {
  size_t tile;
  Share send;
  std::byte* out;
  DType type;
  ReduceOp op;
};

struct CheckRows {
  MoveRows rows;
  uint32_t* marks;  // zeroed; one for each row of the output
};

struct CarryRows {
  size_t tile;
  MoveRows rows;
};

// Any op on a symmetric buffer. A long copy takes a kernel for each phase, a short one only one.
struct Touch {
  enum Kind : uint8_t { kPut, kGet, kFetchAdd, kSignal, kWait, kBarrier };
  enum Phase : uint8_t { kResolve = 1, kCopy = 2, kConclude = 4, kAll = 7 };

  Kind kind;
  Access access;
  Rows rows = {};                    // without an offset for ops that move no data
  const int32_t* channel = nullptr;  // or null
  std::byte* old = nullptr;
  Phase phases = kAll;
};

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

using Step =
    std::variant<Fill, Raise, Move, Fold, CheckRows, CarryRows, Touch, Pack, Shift, Conclude>;

}  // namespace jaxcoll::gpu
