#include "cuda/plan.h"

#include <algorithm>

#include "protocol/error.h"

namespace jaxcoll::gpu {
namespace {

// Sizes are in units of a tile, so that tests with small tiles take every branch.
size_t bytes_worth_a_block(const Call& call) { return call.tile_bytes / 8; }

}  // namespace

void Planner::zero(std::byte* data, size_t bytes) const {
  if (bytes > 0) launch(Fill{data, bytes, false}, blocks_for(bytes, call));
}

Tiling::Tiling(size_t bytes, const Call& call, int most_blocks)
    : blocks(std::min(blocks_for(bytes, call), most_blocks)),
      tile(std::clamp(round_up(divide_up(bytes, blocks), kTileAlignment), bytes_worth_a_block(call),
                      call.tile_bytes)) {}

int blocks_for(size_t bytes, const Call& call) {
  const size_t wanted = divide_up(bytes, bytes_worth_a_block(call));
  return static_cast<int>(std::clamp<size_t>(wanted, 1, kMostFreeBlocks));
}

size_t workspace_count(const Request& request) {
  return std::visit([]<typename R>(const R&) { return kWorkspaceArrays<R>; }, request);
}

void plan(Queue& queue, const Call& call, const Request& request,
          std::span<const Array> workspace) {
  if (workspace.size() != workspace_count(request)) {
    throw Error("the custom call is malformed: it lacks its workspace");
  }
  const Planner planner{queue, call, workspace};
  std::visit([&](const auto& decoded) { plan_op(planner, decoded); }, request);
}

void poison(Queue& queue, const Array& array) {
  if (array.bytes() > 0) queue.launch(Fill{array.data, array.bytes(), true}, 1);
}

}  // namespace jaxcoll::gpu
