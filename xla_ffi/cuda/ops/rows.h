// The ragged exchange of rows, for ragged_all_to_all, dispatch and combine.
#pragma once

#include <algorithm>

#include "cuda/device/link.h"
#include "cuda/planner.h"

namespace jaxcoll::gpu {

// Checks that all rows are in range, and that none of the output is written twice.
struct CheckRows {
  MoveRows rows;
  uint32_t* marks;  // zeroed; one for each row of the output
};

// Then moves them.
struct CarryRows {
  size_t tile;
  MoveRows rows;
};

template <>
inline constexpr size_t kWorkspaceArrays<MoveRows> = 1;

template <>
struct StepsOf<MoveRows> : Steps<CheckRows, CarryRows> {};

// Checks one side's segments, and with `marks` that no row is named twice.
template <typename Team>
JAXCOLL_DEVICE void check_spans(const Team& team, const Call& call, const RowSpans& spans,
                                size_t segments, uint32_t* marks) {
  const bool is_listed = spans.index != nullptr;
  for (size_t s = team.block; s < segments; s += team.blocks) {
    const int64_t offset = spans.offsets[s];
    const int64_t count = spans.sizes[s];
    if (count == 0) continue;
    if (!passes(call, check_range(offset, count, is_listed ? spans.index_size : spans.rows)))
      return;
    if (!is_listed && marks == nullptr) continue;
    for (int64_t i = offset + team.lane; i < offset + count; i += team.lanes) {
      int64_t row = i;
      if (is_listed) {
        const auto limit = static_cast<int64_t>(spans.rows * spans.repeat);
        if (!passes(call, check_below(Fault::kIndex, spans.index[i], limit))) return;
        row = spans.index[i] / static_cast<int64_t>(spans.repeat);
      }
      if (marks != nullptr && swap_in(marks[row], 1U) != 0) {
        fail(call, Fault{Fault::kWrittenTwice, row});
        return;
      }
    }
  }
}

template <typename Team>
JAXCOLL_DEVICE void perform(const Team& team, const Call& call, const CheckRows& step) {
  const size_t segments = call.ranks * step.rows.segments;
  check_spans(team, call, step.rows.send, segments, nullptr);
  check_spans(team, call, step.rows.recv, segments, step.marks);
}

// One segment's rows, from position `begin` on.
struct Segment {
  const RowSpans& spans;
  size_t row_bytes;
  size_t offset;
  size_t begin;

  JAXCOLL_DEVICE std::byte* operator()(size_t position) const {
    position += begin;
    if (spans.index == nullptr) return spans.data + offset * row_bytes + position;
    const size_t row = spans.index[offset + position / row_bytes] / spans.repeat;
    return spans.data + row * row_bytes + position % row_bytes;
  }

  JAXCOLL_DEVICE size_t grain() const { return bits_of(spans.data) | row_bytes | begin; }
};

class RowFlow {
 public:
  JAXCOLL_DEVICE RowFlow(Lanes lanes, const Call& call, const CarryRows& step)
      : lanes_(lanes), call_(call), rows_(step.rows), tile_(step.tile) {
    for (int peer = 0; peer < call.ranks; ++peer) {
      for (size_t s = peer * rows_.segments; s < (peer + 1) * rows_.segments; ++s) {
        sent_[peer] += rows_.send.sizes[s];
        expected_[peer] += rows_.recv.sizes[s];
      }
    }
  }

  JAXCOLL_DEVICE size_t sends(int peer) const { return sent_[peer] * rows_.row_bytes; }
  JAXCOLL_DEVICE size_t receives(int peer) const { return expected_[peer] * rows_.row_bytes; }
  JAXCOLL_DEVICE uint64_t value(int peer) const { return sent_[peer]; }

  JAXCOLL_DEVICE bool agrees(int peer, uint64_t value) const {
    return passes(call_, check_rows_from(peer, static_cast<int64_t>(value), expected_[peer]));
  }

  JAXCOLL_DEVICE void push(int peer, size_t begin, size_t bytes, std::byte* to) const {
    walk(rows_.send, peer, begin, bytes, [&](const Segment& segment, size_t at, size_t count) {
      copy(lanes_, Flat{to + at}, segment, count);
    });
  }

  JAXCOLL_DEVICE void take(const Link& link, size_t begin) const {
    for (int peer = 0; peer < call_.ranks; ++peer) {
      const size_t bytes = in_tile(receives(peer), begin, tile_);
      walk(rows_.recv, peer, begin, bytes, [&](const Segment& segment, size_t at, size_t count) {
        copy(lanes_, segment, Flat{link.inbox(peer) + at}, count);
      });
    }
  }

 private:
  // Visits the segments that hold `bytes` of a peer's stream from `begin` on.
  template <typename Visit>
  JAXCOLL_DEVICE void walk(const RowSpans& spans, int peer, size_t begin, size_t bytes,
                           const Visit& visit) const {
    for (size_t s = peer * rows_.segments, done = 0; done < bytes; ++s) {
      const size_t size = spans.sizes[s] * rows_.row_bytes;
      const size_t count = in_tile(size, begin, bytes - done);
      if (count > 0) {
        visit(Segment{spans, rows_.row_bytes, static_cast<size_t>(spans.offsets[s]), begin}, done,
              count);
      }
      done += count;
      begin -= smaller(begin, size);
    }
  }

  const Lanes lanes_;
  const Call& call_;
  const MoveRows& rows_;
  const size_t tile_;
  int64_t sent_[kMaxDevices] = {};  // in rows
  int64_t expected_[kMaxDevices] = {};
};

// CheckRows has passed, or this kernel would not have started.
template <typename Team>
JAXCOLL_DEVICE void perform(const Team& team, const Call& call, const CarryRows& step) {
  relay(team, call, call.everyone(), step.tile, RowFlow(of_block(team), call, step));
}

inline void plan_op(const Planner& planner, const MoveRows& request) {
  const Call& call = planner.call;
  const Array& marks = planner.workspace[0];
  if (marks.bytes() != request.recv.rows * sizeof(uint32_t)) {
    throw Error("the custom call is malformed: its workspace does not fit");
  }
  const size_t bytes = request.recv.rows * request.row_bytes;
  planner.zero(marks.data, marks.bytes());
  const size_t segments = std::clamp<size_t>(call.ranks * request.segments, 1, kMostFreeBlocks);
  planner.launch(CheckRows{request, marks.as<uint32_t>()}, static_cast<int>(segments));
  if (!request.keep) planner.zero(request.recv.data, bytes);
  // The true sizes are on the device. An even spread is the best guess.
  const Tiling tiling(bytes / call.ranks, call);
  planner.launch(CarryRows{tiling.tile, request}, tiling.blocks);
}

}  // namespace jaxcoll::gpu
