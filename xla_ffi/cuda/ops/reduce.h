// psum, pmax, pmin and psum_scatter. The inboxes are read in rank order, whoever arrived first.
#pragma once

#include <algorithm>
#include <type_traits>

#include "cuda/device/link.h"
#include "cuda/device/numbers.h"
#include "cuda/ops/exchange.h"

namespace jaxcoll::gpu {

// Sends each rank its piece, and reduces the pieces that arrive.
struct Fold {
  size_t tile;
  Share send;
  std::byte* out;
  DType type;
  ReduceOp op;
};

template <>
struct StepsOf<Reduce> : Steps<Fold> {};

template <typename T>
JAXCOLL_DEVICE T combine(ReduceOp op, T a, T b) {
  if (op == ReduceOp::kSum) {
    if constexpr (std::is_integral_v<T>) {
      using Wrapping = std::make_unsigned_t<T>;
      return static_cast<T>(static_cast<Wrapping>(a) + static_cast<Wrapping>(b));
    } else {
      return a + b;
    }
  }
  if constexpr (std::is_floating_point_v<T>) {
    if (b != b) return b;  // a NaN in `a` survives the comparison below
  }
  return (op == ReduceOp::kMax ? b > a : b < a) ? b : a;
}

struct FoldFlow : PlainFlow {
  Lanes lanes;
  int rank;
  int ranks;
  const Fold& step;

  JAXCOLL_DEVICE size_t sends(int peer) const { return step.send.bytes(peer); }
  JAXCOLL_DEVICE size_t receives(int) const { return step.send.bytes(rank); }

  JAXCOLL_DEVICE void push(int peer, size_t begin, size_t bytes, std::byte* to) const {
    copy(lanes, Flat{to}, Piece{step.send.pieces, peer, begin}, bytes);
  }

  template <typename T, typename Wide, int kCount>
  JAXCOLL_DEVICE void fold_units(const Link& link, std::byte* out, size_t from, size_t to) const {
    using Unit = Vector<T, kCount>;
    JAXCOLL_KEEP_LOOP
    for (size_t at = from + lanes.index * sizeof(Unit); at < to; at += lanes.count * sizeof(Unit)) {
      Wide total[kCount] = {};
      JAXCOLL_KEEP_LOOP
      for (int peer = 0; peer < ranks; ++peer) {
        const Unit part = *reinterpret_cast<const Unit*>(link.inbox(peer) + at);
        JAXCOLL_UNROLL
        for (int i = 0; i < kCount; ++i) {
          const auto value = static_cast<Wide>(part.at[i]);
          total[i] = peer == 0 ? value : combine(step.op, total[i], value);
        }
      }
      Unit result;
      JAXCOLL_UNROLL
      for (int i = 0; i < kCount; ++i) result.at[i] = static_cast<T>(total[i]);
      *reinterpret_cast<Unit*>(out + at) = result;
    }
  }

  template <typename T, typename Wide = T>
  JAXCOLL_DEVICE void fold(const Link& link, size_t begin) const {
    const size_t bytes = in_tile(receives(rank), begin, step.tile);
    if (bytes == 0) return;
    std::byte* out = step.out + begin;
    const size_t whole = bits_of(out) % 16 == 0 ? bytes / 16 * 16 : 0;
    fold_units<T, Wide, 16 / sizeof(T)>(link, out, 0, whole);
    fold_units<T, Wide, 1>(link, out, whole, bytes);
  }

  JAXCOLL_DEVICE void take(const Link& link, size_t begin) const {
    switch (step.type) {
        // clang-format off
      case DType::kS8: return fold<int8_t>(link, begin);
      case DType::kS16: return fold<int16_t>(link, begin);
      case DType::kS32: return fold<int32_t>(link, begin);
      case DType::kS64: return fold<int64_t>(link, begin);
      case DType::kU16: return fold<uint16_t>(link, begin);
      case DType::kU32: return fold<uint32_t>(link, begin);
      case DType::kU64: return fold<uint64_t>(link, begin);
      case DType::kF16: return fold<__half, float>(link, begin);
      case DType::kBF16: return fold<__nv_bfloat16, float>(link, begin);
      case DType::kF32: case DType::kC64: return fold<float>(link, begin);
      case DType::kF64: case DType::kC128: return fold<double>(link, begin);
      default: return fold<uint8_t>(link, begin);  // and bool. Decoding refuses the rest
        // clang-format on
    }
  }
};

template <typename Team>
JAXCOLL_DEVICE void perform(const Team& team, const Call& call, const Fold& step) {
  const FoldFlow flow{{}, of_block(team), call.rank, call.ranks, step};
  relay(team, call, call.everyone(), step.tile, flow);
}

inline void plan_op(const Planner& planner, const Reduce& request) {
  const Call& call = planner.call;
  if (request.average) throw Error("the custom call is malformed: on CUDA it cannot average");
  const size_t bytes = request.send.piece_bytes();
  const auto fold = [&](const Share& send, std::byte* out) {
    const Tiling tiling(send.pieces.piece_bytes(), call);
    planner.launch(Fold{tiling.tile, send, out, request.type, request.op}, tiling.blocks);
  };
  // A reduce-scatter and an all-gather send 2 / ranks of the bytes, but cost a second kernel.
  if (request.send.parts > 1 || call.ranks <= 2 || bytes <= 2 * call.tile_bytes) {
    fold(all_of(request.send), request.out);
    return;
  }
  const auto ranks = static_cast<size_t>(call.ranks);
  const size_t run = round_up(divide_up(bytes, ranks), kTileAlignment);
  const Share in{{request.send.base, 1, run, ranks}, bytes};
  std::byte* mine = request.out + std::min(bytes, run * call.rank);
  fold(in, mine);
  const Mask others = call.everyone() & ~bit(call.rank);
  move(planner, all_of(Pieces::whole(mine, in.bytes(call.rank))),
       {{request.out, 1, run, ranks}, bytes}, others, others);
}

}  // namespace jaxcoll::gpu
