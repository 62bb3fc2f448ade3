// What each build of the loops offers to reduce() and finish(), and to the GEMM's planner.
#pragma once

#include <cstddef>

#include "kernels/dtype.h"

namespace jaxcoll::kernels {

struct Fold {
  const std::byte* const* parts;
  size_t part_count;
  size_t count;
  std::byte* out;
};

// Powers of two that bound 1 and some magnitudes. Zeros, infinities and NaNs do not count.
struct Exponents {
  int low;
  int high;
};

struct ReduceLoops {
  void (*reduce)(const Fold& fold, DType type, ReduceOp op);
  void (*finish)(const Fold& fold, DType type, float divisor, const float* bias, float scale);
  Exponents (*exponents)(const std::byte* data, int64_t count, DType type);  // f32 or bf16
};

}  // namespace jaxcoll::kernels
