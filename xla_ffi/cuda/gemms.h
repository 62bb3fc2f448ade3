// The GEMMs of one matmul, and the places of its operands, scales and product in the workspace.
#pragma once

#include "cuda/plan.h"

namespace jaxcoll::gpu {

// Throws unless the plan and the workspace that Python chose suit the call.
void expect_fit(bool condition);

// How the product is cut into a chunk for each rank.
struct Cut {
  size_t row_parts = 1;
  size_t column_parts = 1;
  size_t run = 0;             // consecutive rows of one chunk, if there are several row parts
  bool is_pipelined = false;  // each chunk has a GEMM of its own
};

class Gemms {
 public:
  // `a` stands for all that `multiply` will get, which have its shapes. Queues the packing of b.
  Gemms(const Planner& planner, const Matmul& matmul, const ScaledArray& a, const Cut& cut);

  // Queues the packing of an `a`.
  void take(const ScaledArray& a);
  // Queues the GEMM of one chunk, or of all. With `out`, it writes there, in the result's type.
  void multiply(int chunk, int busy_blocks, std::byte* out = nullptr) const;

  // Their wire type is f32.
  const Partials& partials() const { return partials_; }

 private:
  Pack describe_a(const ScaledArray& a) const;
  // Decides where the GEMM finds the scales, and queues the step if it has anything to do.
  const float* pack(Pack& step, float* room) const;

  const Planner& planner_;
  const Matmul& matmul_;
  const Cut cut_;
  Pack a_;
  Pack b_;
  float* a_room_ = nullptr;
  const float* a_scales_ = nullptr;
  const float* b_scales_ = nullptr;
  Partials partials_{};
};

}  // namespace jaxcoll::gpu
