// What a header in ops/ builds on. An op is a short list of steps on one stream, and a step is the
// argument of one kernel. The header defines, for a request R:
//   plan_op(planner, R)          which launches the steps; without it, plan.cc does not compile
//   perform(team, call, step)    the kernel, for each new kind of step
//   StepsOf<R>                   which names those kinds
#pragma once

#include <span>
#include <tuple>

#include "cuda/state.h"
#include "protocol/requests.h"

namespace jaxcoll::gpu {

inline constexpr size_t kTileAlignment = 16;
inline constexpr size_t kMostFreeBlocks = 1024;  // in a kernel that waits for nobody

template <typename... Kinds>
struct Steps {
  using List = std::tuple<Kinds...>;
};

// A kind that several requests launch is named for only one of them.
template <typename R>
struct StepsOf : Steps<> {};

// How many results jaxcoll/_src/cuda/backend.py adds to the call.
template <typename R>
inline constexpr size_t kWorkspaceArrays = 0;

// A step that trusts no traced value and talks to nobody may run even in a launch that has failed.
template <typename Kind>
concept RunsAlways = Kind::kRunsAlways;

struct Fill {  // with zeros
  std::byte* data;
  size_t bytes;
};

// Does only what every kernel of one block does: spoils the results if the launch has failed.
struct Idle {};

// The first kernel of a launch.
struct Begin {
  static constexpr bool kRunsAlways = true;

  Current current;
};

// Who applies an operand's scales: our kernels after the GEMM, or cuBLASLt in one of its modes.
enum class Scaling : uint8_t { kAfter, kTensor, kOuter, kVector128, kBlock128 };

// What jaxcoll/_src/cuda/gemms.py has chosen for a matmul. The defaults are those of version 1.
struct GemmOptions {
  Scaling scaling = Scaling::kAfter;  // never kBlock128, which the plan picks for a weight
  bool is_pipelined = true;           // a GEMM for each rank, rather than one for all
  bool is_direct = false;             // the GEMM writes the op's result
  DType product_type = DType::kF32;   // else it writes this type to the workspace
};

class Queue;

struct Planner {
  Queue& queue;
  const Call& call;
  std::span<const Array> workspace;
  GemmOptions gemm;

  // In plan.h, which knows all kinds of step.
  template <typename Kind>
  void launch(const Kind& step, int blocks) const;

  void zero(std::byte* data, size_t bytes) const;
};

// For a kernel that waits for nobody and touches about `bytes`.
int blocks_for(size_t bytes, const Call& call);

// For a kernel that sends up to `bytes` to each peer. Every rank must compute the same tiling.
// Block b carries tiles b, b + blocks, ... of each piece.
struct Tiling {
  Tiling(size_t bytes, const Call& call, int most_blocks = kMaxBlocks);

  int blocks;
  size_t tile;
};

}  // namespace jaxcoll::gpu
