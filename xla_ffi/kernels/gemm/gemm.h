// The one GEMM under all fused ops.
#pragma once

#include <cstdint>
#include <functional>

#include "kernels/formats/all.h"

namespace jaxcoll {

// What an index along one axis of an operand adds to the position of its scale.
struct ScaleIndex {
  int64_t block = INT64_MAX / 2;  // indices that share a scale
  int64_t stride = 0;
  const int64_t* listed = nullptr;  // for `a` only: the offset of each index, in place of those
  int64_t first = 0;                // is added to each index

  JAXCOLL_ALWAYS_INLINE int64_t block_of(int64_t i) const {
    return block == 1 ? first + i : stride == 0 ? 0 : (first + i) / block;
  }
  JAXCOLL_ALWAYS_INLINE int64_t operator[](int64_t i) const {
    return listed ? listed[first + i] : block_of(i) * stride;
  }
  JAXCOLL_ALWAYS_INLINE ScaleIndex from(int64_t i) const {
    return {block, stride, listed, first + i};
  }
};

// Element (i, k) stands for (code - zero_points[at]) * values[at] * factor, where i is a row of `a`
// or a column of `b`, and at = outer[i] + inner[k]. `a` has only values, and those in f32.
struct Scale {
  const void* values = nullptr;  // null: all 1, and the indices have no strides
  DType type = DType::kF32;
  ScaleIndex outer = {};
  ScaleIndex inner = {};
  const int8_t* zero_points = nullptr;  // for integer codes with `values`; null: all 0
  float factor = 1;
};

// A dense row-major matrix, aligned to its element only. Each row starts on a byte.
struct Operand {
  const void* data = nullptr;
  DType type = DType::kF32;  // see Format::uses
  Scale scale;
};

struct Gemm {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  Operand a;  // (m, k)
  Operand b;  // (k, n), or (n, k) with transpose_b
  bool transpose_b = false;
  float* c = nullptr;   // (m, n), overwritten
  int64_t other_k = 0;  // of a slice: how much deeper the stored operands are
};

// The threads that one call may use. `run(tasks, body)` calls body(task, worker) once for each
// task and returns when all are done; calls that overlap have different workers, below `size`.
struct Team {
  int size = 1;
  std::function<void(int64_t, const std::function<void(int64_t, int)>&)> run;
};

// c = (a * a.scale) @ (b * b.scale), with sums in f32. A scale multiplies either its elements or
// the sums of their products, which differ only in rounding. The bits depend on the problem and
// the vector path, and not on the team's size.
void gemm(const Gemm& problem, const Team& team);

}  // namespace jaxcoll
