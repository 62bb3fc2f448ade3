// send and recv. Nothing but the messages themselves orders the ranks within a launch.
#pragma once

#include "rig.h"

namespace jaxcoll::gpu::test {

// The bytes of one message, and the operands of ops on them.
class Payload {
 public:
  Payload(Rig& rig, size_t bytes)
      : size_(static_cast<int64_t>(bytes)), data_(rig.noise(bytes)), token_(rig.hold({-1})) {}

  Envelope envelope(const int32_t* peer, const int32_t* tag) const {
    return {{data_, DType::kU8, "uint8", 1, {&size_, 1}}, peer, tag, token_};
  }

  bool has_arrived_in(const Payload& other) const {
    return same(data_, other.data_, size_) && *other.token_ == 0;
  }

 private:
  int64_t size_;
  std::byte* data_;
  int32_t* token_;
};

class Post {
 public:
  explicit Post(Rig& rig) : numbers_(rig.make<int32_t>(kMaxDevices + 1)) {
    for (int i = 0; i <= kMaxDevices; ++i) numbers_[i] = i;
  }

  void send(RankQueue& queue, const Payload& payload, int to, int tag = 0) const {
    submit(queue, Send{payload.envelope(numbers_ + to, numbers_ + tag)});
  }

  void recv(RankQueue& queue, const Payload& payload, int from, int tag = 0) const {
    submit(queue, Recv{payload.envelope(numbers_ + from, numbers_ + tag)});
  }

 private:
  int32_t* numbers_;
};

// Round a ring, with two tags that are received in another order than they were sent.
inline void messages(Rig& rig) {
  const Post post(rig);
  const size_t sizes[] = {5, 3 * rig.tile + 7, 0, 5, rig.tile};
  const int tags[] = {0, 1, 1, 0, 1};
  const auto make = [&](int) {
    std::vector<Payload> all;
    for (const size_t bytes : sizes) all.emplace_back(rig, bytes);
    return all;
  };
  const auto in = rig.for_each_rank(make);
  const auto out = rig.for_each_rank(make);
  rig.succeed([&](RankQueue& queue, int rank) {
    for (int i = 0; i < 5; ++i) post.send(queue, in[rank][i], (rank + 1) % rig.ranks, tags[i]);
    for (const int i : {1, 2, 0, 4, 3}) {
      post.recv(queue, out[rank][i], (rank + rig.ranks - 1) % rig.ranks, tags[i]);
    }
  });
  for (int rank = 0; rank < rig.ranks; ++rank) {
    for (int i = 0; i < 5; ++i) expect(in[rank][i].has_arrived_in(out[(rank + 1) % rig.ranks][i]));
  }
}

// A small message stays in the pool while larger ones, too many to fit, pass it.
inline void full_pool(Rig& rig) {
  const Post post(rig);
  const size_t sizes[] = {200 * rig.tile, 1, 300 * rig.tile, 511 * rig.tile - 3, 250 * rig.tile};
  std::vector<Payload> in;
  std::vector<Payload> out;
  for (const size_t bytes : sizes) {
    in.emplace_back(rig, bytes);
    out.emplace_back(rig, bytes);
  }
  rig.succeed([&](RankQueue& queue, int rank) {
    for (int i = 0; i < 5 && rank == 0; ++i) post.send(queue, in[i], 1, i == 1);
    for (const int i : {0, 2, 3, 4, 1}) {
      if (rank == 1) post.recv(queue, out[i], 0, i == 1);
    }
  });
  for (int i = 0; i < 5; ++i) expect(in[i].has_arrived_in(out[i]));
}

inline void failed_messages(Rig& rig) {
  const Post post(rig);
  const Payload stale(rig, 400 * rig.tile);
  const Payload fresh(rig, 400 * rig.tile);
  const Payload out(rig, 400 * rig.tile);
  const auto fails = [&](const auto& on_sender, const auto& on_receiver, const std::string& why) {
    rig.launch(
        [&](RankQueue& queue, int rank) {
          if (rank == 0) on_sender(queue);
          if (rank == 1) on_receiver(queue);
          queue.launch(Tidy{}, 1);
        },
        0.1);
    expect((rig.report(0) + rig.report(1)).find(why) != std::string::npos, rig.report(0));
  };
  const auto nothing = [](RankQueue&) {};
  const auto send_stale = [&](RankQueue& queue) { post.send(queue, stale, 1); };
  // Sending comes first, so it has to find the room without the receiver's help.
  const auto expect_nothing_left = [&] {
    rig.succeed([&](RankQueue& queue, int rank) {
      if (rank == 0) post.send(queue, fresh, 1);
    });
    rig.succeed([&](RankQueue& queue, int rank) {
      if (rank == 1) post.recv(queue, out, 0);
    });
    expect(fresh.has_arrived_in(out));
  };

  fails([&](RankQueue& queue) { send_stale(queue), send_stale(queue); }, nothing,
        cat("the limit of ", kPages * rig.tile, " bytes in flight"));
  expect_nothing_left();
  fails(
      send_stale, [&](RankQueue& queue) { post.recv(queue, out, 0, 3); },
      "waiting for rank 0 to send with tag 3");
  expect_nothing_left();
  fails(send_stale, [&](RankQueue& queue) { post.recv(queue, out, rig.ranks); }, "is out of range");
  expect_nothing_left();

  // The message of a launch that succeeded stays, for a recv of the right type.
  const Payload small(rig, 3);
  rig.succeed([&](RankQueue& queue, int rank) {
    if (rank == 0) post.send(queue, stale, 1);
  });
  fails(
      nothing, [&](RankQueue& queue) { post.recv(queue, small, 0); },
      cat("the message from rank 0 with tag 0 is uint8[", 400 * rig.tile, "]"));
  rig.succeed([&](RankQueue& queue, int rank) {
    if (rank == 1) post.recv(queue, out, 0);
  });
  expect(stale.has_arrived_in(out));
}

}  // namespace jaxcoll::gpu::test
