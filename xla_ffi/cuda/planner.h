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

// How many results jaxcoll/_src/cuda/workspaces.py adds to the call.
template <typename R>
inline constexpr size_t kWorkspaceArrays = 0;

struct Fill {
  std::byte* data;
  size_t bytes;
  bool is_poison;  // all ones, and only if the launch has failed; otherwise zeros
};

class Queue;

struct Planner {
  Queue& queue;
  const Call& call;
  std::span<const Array> workspace;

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
