// The ops on symmetric buffers. Only signals and barriers order the ranks within a launch.
#pragma once

#include <set>

#include "rig.h"

namespace jaxcoll::gpu::test {

// A buffer on every rank, and the operands of ops on it.
class Symmetric {
 public:
  Symmetric(Rig& rig, int32_t id, size_t capacity, size_t row_bytes)
      : capacity_(capacity), row_bytes_(row_bytes), numbers_(rig.make<int32_t>(kChannels + 2) + 1) {
    for (int i = -1; i <= kChannels; ++i) numbers_[i] = i;
    BufferEntry entry{{}, capacity * row_bytes, 0, 0};
    for (int rank = 0; rank < rig.ranks; ++rank) {
      std::byte* window = rig.make<std::byte>(sizeof(Window) + entry.bytes);
      entry.windows[rig.seat(rank)] = reinterpret_cast<Window*>(window);
      data.push_back(window + sizeof(Window));
      handles.push_back(rig.hold({id, 0}));
    }
    for (int rank = 0; rank < rig.ranks; ++rank) {
      const int at = entry_for(id, rank % 2);  // on some, as if its first choice had been taken
      rig.heap(rank).buffers[at] = entry;
      rig.heap(rank).buffer_ids[at] = id;
    }
  }

  const int32_t* number(int value) const { return numbers_ + value; }
  Access access(int rank, int peer) const { return {handles[rank], handles[rank], number(peer)}; }

  Rows rows(std::byte* array, size_t count, int offset) const {
    return {array, count, row_bytes_, capacity_, number(offset)};
  }

  std::vector<std::byte*> data;
  std::vector<int32_t*> handles;

 private:
  size_t capacity_;
  size_t row_bytes_;
  int32_t* numbers_;
};

// Rows go round a ring through one slot, which the receiver hands back on a second channel.
inline void signals(Rig& rig) {
  constexpr int kTurns = 3;
  for (const size_t row_bytes : {size_t{5}, rig.tile + 16}) {
    const Symmetric buffer(rig, static_cast<int32_t>(row_bytes), 4, row_bytes);
    const size_t bytes = 2 * row_bytes;
    const auto in = rig.for_each_rank([&](int) { return rig.noise(kTurns * bytes); });
    const auto out = rig.for_each_rank([&](int) { return rig.noise(kTurns * bytes); });
    rig.succeed([&](RankQueue& queue, int rank) {
      const Access next = buffer.access(rank, (rank + 1) % rig.ranks);
      const Access previous = buffer.access(rank, (rank + rig.ranks - 1) % rig.ranks);
      for (int turn = 0; turn < kTurns; ++turn) {
        submit(queue, Put{next, buffer.rows(in[rank] + turn * bytes, 2, 1), buffer.number(0)});
        submit(queue, Wait{previous, buffer.number(0)});
        submit(queue, Get{buffer.access(rank, rank), buffer.rows(out[rank] + turn * bytes, 2, 1)});
        submit(queue, Signal{previous, buffer.number(kChannels - 1)});
        submit(queue, Wait{next, buffer.number(kChannels - 1)});
      }
    });
    const std::byte* zeros = rig.make<std::byte>(row_bytes);
    for (int rank = 0; rank < rig.ranks; ++rank) {
      expect(same(out[(rank + 1) % rig.ranks], in[rank], kTurns * bytes));
      expect(same(buffer.data[rank], zeros, row_bytes));
      expect(same(buffer.data[rank] + 3 * row_bytes, zeros, row_bytes));
    }
  }
}

// Each rank reads what a third one put.
inline void barriers(Rig& rig) {
  const size_t bytes = rig.tile + 3;
  const Symmetric buffer(rig, 1, 1, bytes);
  const auto in = rig.for_each_rank([&](int) { return rig.noise(bytes); });
  const auto out = rig.for_each_rank([&](int) { return rig.noise(bytes); });
  rig.succeed([&](RankQueue& queue, int rank) {
    submit(queue,
           Put{buffer.access(rank, (rank + 1) % rig.ranks), buffer.rows(in[rank], 1, 0), nullptr});
    submit(queue, Barrier{buffer.access(rank, -1)});
    submit(queue, Get{buffer.access(rank, (rank + 2) % rig.ranks), buffer.rows(out[rank], 1, 0)});
  });
  for (int rank = 0; rank < rig.ranks; ++rank)
    expect(same(out[rank], in[(rank + 1) % rig.ranks], bytes));
}

template <typename T>
void check_fetch_add(Rig& rig) {
  constexpr int kTurns = 2;
  const Symmetric buffer(rig, sizeof(T), 3, sizeof(T));
  T* three = rig.hold<T>({3});
  T* old = rig.make<T>(rig.ranks * kTurns);
  rig.succeed([&](RankQueue& queue, int rank) {
    for (int turn = 0; turn < kTurns; ++turn) {
      submit(queue, FetchAdd{buffer.access(rank, 1), buffer.rows(bytes_of(three), 1, 1),
                             bytes_of(old + rank * kTurns + turn)});
    }
  });
  const auto* totals = reinterpret_cast<const T*>(buffer.data[1]);
  expect(totals[0] == 0 && totals[1] == static_cast<T>(3 * kTurns * rig.ranks) && totals[2] == 0);
  expect(std::ssize(std::set<T>(old, old + rig.ranks * kTurns)) == rig.ranks * kTurns);
}

inline void fetch_adds(Rig& rig) {
  check_fetch_add<uint8_t>(rig);
  check_fetch_add<uint16_t>(rig);
  check_fetch_add<uint32_t>(rig);
  check_fetch_add<uint64_t>(rig);
}

}  // namespace jaxcoll::gpu::test
