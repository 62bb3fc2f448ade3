// The body of every kernel.
#pragma once

#include <type_traits>

#include "cuda/device/copy.h"
#include "cuda/device/watch.h"
#include "cuda/steps.h"

namespace jaxcoll::gpu {

template <typename Team, typename Kind>
JAXCOLL_DEVICE void run(const Team& team, const Call& call, const Kind& step) {
  if constexpr (std::is_same_v<Kind, Fill>) {
    if (step.is_poison && !has_failed(call)) return;
    fill(of_grid(team), step.data, step.bytes, step.is_poison ? ~0U : 0U);
  } else if (may_start(team, call)) {
    perform(team, call, step);
  }
}

#ifdef __CUDACC__
// A block of a GPU. A kernel may hold several ranks, so it is told which of a rank's blocks it is.
struct Block {
  int block;
  int blocks;
  int lane = static_cast<int>(threadIdx.x);
  int lanes = static_cast<int>(blockDim.x);

  __device__ Block(int index, int count) : block(index), blocks(count) {}
  __device__ void sync() const { __syncthreads(); }
  __device__ bool all(bool holds) const { return __syncthreads_and(holds) != 0; }
};
#endif

}  // namespace jaxcoll::gpu
