// Turns a request into steps. It calls no CUDA function, so tests run it without a GPU.
#pragma once

#include <compare>
#include <span>

#include "cuda/steps.h"

namespace jaxcoll::gpu {

// c (m, n) = a (m, k) times b, which is (n, k) or, for types wider than 8 bits, may be (k, n). All
// are row-major, n and k are multiples of 16, and addresses are aligned to 16 bytes.
struct GemmShape {
  size_t m;
  size_t n;
  size_t k;
  DType a_type;
  DType b_type;
  DType c_type;
  bool is_b_k_by_n;
  size_t b_stride;  // between rows, in elements
  size_t c_stride;
  Scaling a_scaling;
  Scaling b_scaling;
  int busy_blocks;  // of another kernel, which each hold a multiprocessor meanwhile

  auto operator<=>(const GemmShape&) const = default;
};

struct Product {
  GemmShape shape;
  const std::byte* a;
  const std::byte* b;
  std::byte* c;
  const float* a_scales;  // or null. ops/pack.h has their layouts
  const float* b_scales;
};

// One device's stream of work for one call.
class Queue {
 public:
  virtual ~Queue() = default;

  virtual void launch(const Step& step, int blocks) = 0;
  virtual void multiply(const Product& product) = 0;
  // Runs after all that is queued so far, but alongside what is queued next, until `join`. Its
  // call has no `results`.
  virtual void launch_aside(const Step& step, int blocks) = 0;
  virtual void join() = 0;
};

template <typename Kind>
void Planner::launch(const Kind& step, int blocks) const {
  queue.launch(step, blocks);
}

// `workspace` is the results that jaxcoll/_src/cuda/backend.py adds to the call.
void plan(Queue& queue, const Call& call, const Request& request, std::span<const Array> workspace,
          const GemmOptions& gemm = {});

size_t workspace_count(const Request& request);

// Whether every rank of the group makes this call.
bool is_collective(const Request& request);

}  // namespace jaxcoll::gpu
