// Ops on symmetric buffers. Every check comes before the first write.
#include <algorithm>

#include "cpu/ops/ops.h"
#include "cpu/runtime/device_state.h"
#include "cpu/runtime/link.h"
#include "protocol/handles.h"
#include "protocol/hash.h"

namespace jaxcoll {
namespace {

std::shared_ptr<Buffer> use_handle(Call& call, const Access& access) {
  std::shared_ptr<Buffer> buffer = call.group.self().local->buffers.find(access.handle[0]);
  buffer->advance(call.launch->id.hash(), access);
  return buffer;
}

// A buffer, and the peer that an op names in it.
class Target {
 public:
  Target(Call& call, const Access& access)
      : buffer_(use_handle(call, access)),
        peer_(checked_peer(call, *access.peer)),
        mine_(window_of(call, call.group.rank)),
        theirs_(window_of(call, *access.peer)) {}

  std::byte* address(const Rows& rows) const {
    require(check_rows(rows, buffer_->bytes));
    return theirs_.data + *rows.offset * rows.row_bytes;
  }

  std::atomic<int64_t>& outgoing(int channel) const { return counter(theirs_, mine_, channel); }
  std::atomic<int64_t>& incoming(int channel) const { return counter(mine_, theirs_, channel); }

  void raise(std::atomic<int64_t>& signal) const {
    ++signal;
    peer_.process.ring();
  }

 private:
  static Device& checked_peer(const Call& call, int peer) {
    require(check_peer(peer, call.group.size()));
    return call.member(peer);
  }

  const Window& window_of(const Call& call, int rank) const {
    const Window* window = buffer_->window(call.member(rank).id);
    if (window == nullptr) throw Error(explain({Fault::kNotInMesh, rank}));
    return *window;
  }

  static std::atomic<int64_t>& counter(const Window& receiver, const Window& sender, int channel) {
    require(check_channel(channel));
    return receiver.signals[sender.position * kChannels + channel];
  }

  const std::shared_ptr<Buffer> buffer_;
  const Device& peer_;
  const Window& mine_;
  const Window& theirs_;
};

// Handles order a device's waits on one buffer, so no other thread lowers the counter.
class SignalWatch : public Watch {
 public:
  SignalWatch(const std::atomic<int64_t>& signal, int sender, int channel)
      : signal_(signal), sender_(sender), channel_(channel) {}

  bool ready() override { return signal_ > 0; }
  Peer peer(int rank) const override { return rank == sender_ ? Peer::kMissing : Peer::kUnneeded; }
  std::string purpose() const override { return cat("to signal on channel ", channel_); }

 private:
  const std::atomic<int64_t>& signal_;
  int sender_;
  int channel_;
};

}  // namespace

Task run(Call& call, Put request) {
  const Target target(call, request.access);
  std::byte* to = target.address(request.rows);
  auto* signal = request.channel != nullptr ? &target.outgoing(*request.channel) : nullptr;
  std::copy_n(request.rows.data, request.rows.count * request.rows.row_bytes, to);
  if (signal != nullptr) target.raise(*signal);
  co_return;
}

Task run(Call& call, Get request) {
  const Target target(call, request.access);
  const Rows& rows = request.rows;
  std::copy_n(target.address(rows), rows.count * rows.row_bytes, rows.data);
  co_return;
}

Task run(Call& call, FetchAdd request) {
  const Target target(call, request.access);
  std::byte* element = target.address(request.addend);
  with_unsigned(request.addend.row_bytes, [&]<typename T>(T) {
    const T addend = *reinterpret_cast<const T*>(request.addend.data);
    *reinterpret_cast<T*>(request.old) =
        std::atomic_ref(*reinterpret_cast<T*>(element)).fetch_add(addend);
  });
  co_return;
}

Task run(Call& call, Signal request) {
  const Target target(call, request.access);
  target.raise(target.outgoing(*request.channel));
  co_return;
}

Task run(Call& call, Wait request) {
  const Target target(call, request.access);
  std::atomic<int64_t>& signal = target.incoming(*request.channel);
  SignalWatch watch(signal, *request.access.peer, *request.channel);
  co_await call.until(watch);
  --signal;
}

Task run(Call& call, Barrier request) {
  const int32_t id = request.access.handle[0];
  use_handle(call, request.access);
  // Handles order a buffer's barriers, so they match even from different branches of a program.
  Link link(call, mix(4, static_cast<uint32_t>(id)));
  co_await link.meet(link.offer(Pieces{}));
  co_await link.close();
}

}  // namespace jaxcoll
