// Elementwise reduction of the ranks' contributions, always in rank order.
#pragma once

#include <cstddef>
#include <span>

#include "kernels/dtype.h"

namespace jaxcoll {

using Parts = std::span<const std::byte* const>;

// Every type but the opaque and 8-bit float ones; complex has only sums, bool only max and min.
bool can_reduce(DType type, ReduceOp op);

// out[i] = parts[0][i] op parts[1][i] op ...; f16 and bf16 accumulate in f32 and round once,
// integers wrap, and max and min propagate NaN. `out` overlaps no part.
void reduce(DType type, ReduceOp op, Parts parts, size_t count, std::byte* out);

// The last step of a fused matmul.
struct Finish {
  float divisor = 1;
  const float* bias = nullptr;  // one for each of the `count` elements, or null
  float scale = 1;
  DType type = DType::kF32;
};

// f32, bf16, f16, e4m3fn and e5m2.
bool can_finish(DType type);

// out[i] = cast((sum of the f32 parts / divisor + bias[i]) * scale), to nearest even. The 8-bit
// floats saturate, infinities included; NaN stays NaN.
void finish(const Finish& how, Parts parts, size_t count, std::byte* out);

}  // namespace jaxcoll
