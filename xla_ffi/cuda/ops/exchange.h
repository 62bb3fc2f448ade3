// Regular data movement: all_gather, all_to_all, ppermute and broadcast.
#pragma once

#include "cuda/device/link.h"
#include "cuda/planner.h"

namespace jaxcoll::gpu {

// Pieces of an array that may end early, as when an all-reduce's size does not divide by the ranks.
struct Share {
  Pieces pieces;
  size_t limit;

  constexpr size_t bytes(int rank) const { return pieces.bytes_before(rank, limit); }
};

inline Share all_of(const Pieces& pieces) { return {pieces, pieces.bytes()}; }

// Sends each rank in `to` its piece, and receives a piece from each in `from`.
struct Move {
  size_t tile;
  Share send;
  Share recv;
  Mask to;
  Mask from;
};

template <>
struct StepsOf<Exchange> : Steps<Move> {};

struct MoveFlow : PlainFlow {
  Lanes lanes;
  int ranks;
  const Move& step;

  JAXCOLL_DEVICE size_t sends(int peer) const {
    return has(step.to, peer) ? step.send.bytes(peer) : 0;
  }

  JAXCOLL_DEVICE size_t receives(int peer) const {
    return has(step.from, peer) ? step.recv.bytes(peer) : 0;
  }

  JAXCOLL_DEVICE void push(int peer, size_t begin, size_t bytes, std::byte* to) const {
    copy(lanes, Flat{to}, Piece{step.send.pieces, peer, begin}, bytes);
  }

  JAXCOLL_DEVICE void take(const Link& link, size_t begin) const {
    for (int peer = 0; peer < ranks; ++peer) {
      copy(lanes, Piece{step.recv.pieces, peer, begin}, Flat{link.inbox(peer)},
           in_tile(receives(peer), begin, step.tile));
    }
  }
};

template <typename Team>
JAXCOLL_DEVICE void perform(const Team& team, const Call& call, const Move& step) {
  relay(team, call, call.everyone(), step.tile, MoveFlow{{}, of_block(team), call.ranks, step});
}

inline void move(const Planner& planner, const Share& send, const Share& recv, Mask to, Mask from) {
  const Call& call = planner.call;
  const Tiling tiling(recv.pieces.piece_bytes(), call);
  planner.launch(Move{tiling.tile, send, recv, to, from}, tiling.blocks);
}

inline void plan_op(const Planner& planner, const Exchange& request) {
  const Call& call = planner.call;
  move(planner, all_of(request.send), all_of(request.recv), call.everyone(), call.everyone());
}

inline void plan_op(const Planner& planner, const Permute& request) {
  const Call& call = planner.call;
  Mask to = 0;
  for (int rank = 0; rank < call.ranks; ++rank) {
    if (request.sources[rank] == call.rank) to |= bit(rank);
  }
  const auto source = static_cast<int>(request.sources[call.rank]);
  if (source < 0) planner.zero(request.out, request.bytes);
  move(planner, all_of(Pieces::whole(request.in, request.bytes)),
       all_of(Pieces::whole(request.out, request.bytes)), to, source < 0 ? 0 : bit(source));
}

}  // namespace jaxcoll::gpu
