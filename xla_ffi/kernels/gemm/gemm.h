// The one GEMM under all fused ops.
#pragma once

#include <cstdint>
#include <functional>

#include "kernels/dtype.h"

namespace jaxcoll {

// The factor of element (i, k) is values[outer[i] + inner[k]], where i is a row of `a` or a column
// of `b`. Two index maps cover per-tensor, per-row, per-column and block scales alike.
struct Scale {
  const float* values = nullptr;   // null: unscaled
  const int64_t* outer = nullptr;  // null: all zero
  const int64_t* inner = nullptr;  // null: all zero
  // For `b`, whose scales the GEMM does not scan. An infinite one must meet each element.
  bool has_infinity = false;
};

// A dense row-major matrix of f32, bf16, f16, e4m3fn, e5m2 or s8, aligned to its element only.
struct Operand {
  const void* data = nullptr;
  DType type = DType::kF32;
  Scale scale;
};

struct Gemm {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  Operand a;  // (m, k)
  Operand b;  // (k, n), or (n, k) with transpose_b
  bool transpose_b = false;
  float* c = nullptr;  // (m, n), overwritten
};

// The threads that one call may use. `run(tasks, body)` calls body(task, worker) once for each
// task and returns when all are done; calls that overlap have different workers, below `size`.
struct Team {
  int size = 1;
  std::function<void(int64_t, const std::function<void(int64_t, int)>&)> run;
};

bool is_gemm_operand(DType type);

// c = (a * a.scale) @ (b * b.scale), with sums in f32. A scale multiplies either its elements or
// the sums of their products, which differ only in rounding. The bits depend on the problem and
// the vector path, and not on the team's size.
void gemm(const Gemm& problem, const Team& team);

}  // namespace jaxcoll
