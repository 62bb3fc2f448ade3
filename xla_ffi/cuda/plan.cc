#include "cuda/plan.h"

#include <algorithm>

#include "protocol/error.h"

namespace jaxcoll::gpu {
namespace {

constexpr size_t kAlignment = 16;
constexpr size_t kMostFreeBlocks = 1024;

// Sizes are in units of a tile, so that tests with small tiles take every branch.
size_t bytes_worth_a_block(const Call& call) { return call.tile_bytes / 8; }

Share all_of(const Pieces& pieces) { return {pieces, pieces.bytes()}; }

struct Planner {
  Queue& queue;
  const Call& call;
  std::span<const Array> workspace;

  void zero(std::byte* data, size_t bytes) const {
    if (bytes > 0) queue.launch(Fill{data, bytes, false}, blocks_for(bytes, call));
  }

  void move(const Share& send, const Share& recv, Mask to, Mask from) const {
    const Tiling tiling(recv.pieces.piece_bytes(), call);
    queue.launch(Move{tiling.tile, send, recv, to, from}, tiling.blocks);
  }

  void operator()(const Exchange& request) const {
    move(all_of(request.send), all_of(request.recv), call.everyone(), call.everyone());
  }

  void operator()(const Permute& request) const {
    Mask to = 0;
    for (int rank = 0; rank < call.ranks; ++rank) {
      if (request.sources[rank] == call.rank) to |= bit(rank);
    }
    const auto source = static_cast<int>(request.sources[call.rank]);
    if (source < 0) zero(request.out, request.bytes);
    move(all_of(Pieces::whole(request.in, request.bytes)),
         all_of(Pieces::whole(request.out, request.bytes)), to, source < 0 ? 0 : bit(source));
  }

  void operator()(const Reduce& request) const {
    if (request.average) throw Error("the custom call is malformed: on CUDA it cannot average");
    const size_t bytes = request.send.piece_bytes();
    const auto fold = [&](const Share& send, std::byte* out) {
      const Tiling tiling(send.pieces.piece_bytes(), call);
      queue.launch(Fold{tiling.tile, send, out, request.type, request.op}, tiling.blocks);
    };
    // Two shots send 2 / W of what one does, but cost a second kernel.
    if (request.send.parts > 1 || call.ranks <= 2 || bytes <= 2 * call.tile_bytes) {
      fold(all_of(request.send), request.out);
      return;
    }
    const auto ranks = static_cast<size_t>(call.ranks);
    const size_t run = round_up(divide_up(bytes, ranks), kAlignment);
    const Share in{{request.send.base, 1, run, ranks}, bytes};
    std::byte* mine = request.out + std::min(bytes, run * call.rank);
    fold(in, mine);
    const Mask others = call.everyone() & ~bit(call.rank);
    move(all_of(Pieces::whole(mine, in.bytes(call.rank))), {{request.out, 1, run, ranks}, bytes},
         others, others);
  }

  void operator()(const MoveRows& request) const {
    const Array& marks = workspace[0];
    if (marks.bytes() != request.recv.rows * sizeof(uint32_t)) {
      throw Error("the custom call is malformed: its workspace does not fit");
    }
    const size_t bytes = request.recv.rows * request.row_bytes;
    zero(marks.data, marks.bytes());
    const size_t segments = std::clamp<size_t>(call.ranks * request.segments, 1, kMostFreeBlocks);
    queue.launch(CheckRows{request, marks.as<uint32_t>()}, static_cast<int>(segments));
    if (!request.keep) zero(request.recv.data, bytes);
    // The true sizes are on the device. An even spread is the best guess.
    const Tiling tiling(bytes / call.ranks, call);
    queue.launch(CarryRows{tiling.tile, request}, tiling.blocks);
  }

  void operator()(const MatmulReduceScatter& request) const {
    plan_matmul(queue, call, request, workspace);
  }

  void transfer(Touch step) const {
    const size_t bytes = step.rows.count * step.rows.row_bytes;
    if (bytes <= call.tile_bytes) return queue.launch(step, 1);
    step.phases = Touch::kResolve;
    queue.launch(step, 1);
    step.phases = Touch::kCopy;
    queue.launch(step, blocks_for(bytes, call));
    step.phases = Touch::kConclude;
    if (step.channel != nullptr) queue.launch(step, 1);
  }

  void operator()(const Put& request) const {
    transfer({Touch::kPut, request.access, request.rows, request.channel});
  }

  void operator()(const Get& request) const {
    transfer({Touch::kGet, request.access, request.rows});
  }

  void operator()(const FetchAdd& request) const {
    queue.launch(Touch{Touch::kFetchAdd, request.access, request.addend, nullptr, request.old}, 1);
  }

  void operator()(const Signal& request) const {
    queue.launch(Touch{Touch::kSignal, request.access, {}, request.channel}, 1);
  }

  void operator()(const Wait& request) const {
    queue.launch(Touch{Touch::kWait, request.access, {}, request.channel}, 1);
  }

  void operator()(const Barrier& request) const {
    queue.launch(Touch{Touch::kBarrier, request.access}, 1);
  }

  void operator()(const Check& request) const {
    queue.launch(Raise{request.values.data(), request.values.size(), request.zero}, 1);
  }

  void operator()(const AllGatherMatmul&) const { throw Error("it is not supported on CUDA"); }
  void operator()(const Envelope&) const { throw Error("it is not supported on CUDA"); }
};

}  // namespace

Tiling::Tiling(size_t bytes, const Call& call, int most_blocks)
    : blocks(std::min(blocks_for(bytes, call), most_blocks)),
      tile(std::clamp(round_up(divide_up(bytes, blocks), kAlignment), bytes_worth_a_block(call),
                      call.tile_bytes)) {}

int blocks_for(size_t bytes, const Call& call) {
  const size_t wanted = divide_up(bytes, bytes_worth_a_block(call));
  return static_cast<int>(std::clamp<size_t>(wanted, 1, kMostFreeBlocks));
}

size_t workspace_count(const Request& request) {
  if (std::holds_alternative<MatmulReduceScatter>(request)) return 4;
  return std::holds_alternative<MoveRows>(request) ? 1 : 0;
}

void plan(Queue& queue, const Call& call, const Request& request,
          std::span<const Array> workspace) {
  if (workspace.size() != workspace_count(request)) {
    throw Error("the custom call is malformed: it lacks its workspace");
  }
  std::visit(Planner{queue, call, workspace}, request);
}

void poison(Queue& queue, const Array& array) {
  if (array.bytes() > 0) queue.launch(Fill{array.data, array.bytes(), true}, 1);
}

}  // namespace jaxcoll::gpu
