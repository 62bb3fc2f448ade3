// Turns a request into steps. It calls no CUDA function, so tests run it without a GPU.
#pragma once

#include <compare>
#include <span>

#include "cuda/steps.h"

namespace jaxcoll::gpu {

// c (m, n) in f32 = a (m, k) times the transpose of b (n, k). All are dense and row-major, n and k
// are multiples of 16, and addresses are aligned to 16 bytes. It is the one form that fp8 has.
struct GemmShape {
  size_t m;
  size_t n;
  size_t k;
  DType a_type;
  DType b_type;
  size_t workspace_bytes;

  auto operator<=>(const GemmShape&) const = default;
};

struct Product {
  GemmShape shape;
  const std::byte* a;
  const std::byte* b;
  float* c;
  std::byte* workspace;
};

// One device's stream of work for one call.
class Queue {
 public:
  virtual ~Queue() = default;

  virtual void launch(const Step& step, int blocks) = 0;
  virtual void multiply(const Product& product) = 0;
  // Runs after all that is queued so far, but alongside what is queued next, until `join`.
  virtual void launch_aside(const Step& step, int blocks) = 0;
  virtual void join() = 0;
};

template <typename Kind>
void Planner::launch(const Kind& step, int blocks) const {
  queue.launch(step, blocks);
}

// `workspace` is the results that jaxcoll/_src/cuda/workspaces.py adds to the call.
void plan(Queue& queue, const Call& call, const Request& request, std::span<const Array> workspace);

size_t workspace_count(const Request& request);

// Marks a result as invalid: if the launch has failed, overwrites `array` with all ones: NaN, or
// -1.
void poison(Queue& queue, const Array& array);

}  // namespace jaxcoll::gpu
