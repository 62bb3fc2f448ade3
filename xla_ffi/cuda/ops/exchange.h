// Regular data movement: all_gather, all_to_all, ppermute and broadcast.
#pragma once

#include "cuda/device/link.h"
#include "cuda/steps.h"

namespace jaxcoll::gpu {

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

}  // namespace jaxcoll::gpu
