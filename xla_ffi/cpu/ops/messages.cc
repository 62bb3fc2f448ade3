// send and recv, matched by sender, receiver, tag and order: the two sides may be any programs.
#include <algorithm>

#include "cpu/ops/ops.h"
#include "cpu/runtime/device_state.h"
#include "cpu/runtime/failures.h"
#include "protocol/faults.h"

namespace jaxcoll {
namespace {

class RoomWatch : public Watch {
 public:
  RoomWatch(Mailroom& mail, size_t bytes, int receiver)
      : mail_(mail), bytes_(bytes), receiver_(receiver) {}

  bool ready() override { return reserved_ = reserved_ || mail_.try_reserve(bytes_); }
  Peer peer(int rank) const override {
    return rank == receiver_ ? Peer::kMissing : Peer::kUnneeded;
  }
  std::string purpose() const override {
    return cat("or others to receive earlier messages: the limit of ", kMaxBytesInFlight,
               " bytes in flight is reached");
  }

 private:
  Mailroom& mail_;
  size_t bytes_;
  int receiver_;
  bool reserved_ = false;
};

class MessageWatch : public Watch {
 public:
  MessageWatch(const Call& call, int sender, int tag)
      : self_(call.group.self()), sender_(call.member(sender)), rank_(sender), tag_(tag) {}

  bool ready() override {
    while (message == nullptr) {
      message = self_.local->mail.take(self_, sender_.id, tag_);
      if (message == nullptr) return false;
      // It was meant for a launch that failed here. Running that again sends a new one.
      if (has_failed(self_, message->scope, message->launch)) {
        Mailroom::acknowledge(*std::exchange(message, nullptr), sender_.process);
      }
    }
    return true;
  }
  Peer peer(int rank) const override { return rank == rank_ ? Peer::kMissing : Peer::kUnneeded; }
  std::string purpose() const override { return cat("to send with tag ", tag_); }

  Message* message = nullptr;

 private:
  const Device& self_;
  const Device& sender_;
  int rank_;
  int tag_;
};

}  // namespace

Task run(Call& call, Send request) {
  require(check_peer(*request.peer, call.group.size()));
  const Device& receiver = call.member(*request.peer);
  const size_t bytes = request.payload.bytes();
  if (bytes > kMaxBytesInFlight) {
    throw Error("a message of ", bytes, " bytes is over the limit of ", kMaxBytesInFlight,
                " bytes in flight. Send it in parts, or use ppermute");
  }
  const std::string type = request.payload.describe();
  Mailroom& mail = call.group.self().local->mail;
  RoomWatch watch(mail, bytes, *request.peer);
  co_await call.until(watch);

  Message& message = mail.compose(bytes);
  message.scope = call.scope;
  message.launch = call.launch.number;
  message.sender = call.group.self().id;
  message.tag = *request.tag;
  message.type.assign(type);
  std::copy_n(request.payload.data, bytes, message.payload());
  mail.post(message, receiver);
  *request.next_token = 0;
}

Task run(Call& call, Recv request) {
  const int sender = *request.peer;
  require(check_peer(sender, call.group.size()));
  const size_t bytes = request.payload.bytes();
  decltype(Message::type) type;
  type.assign(request.payload.describe());
  MessageWatch watch(call, sender, *request.tag);
  co_await call.until(watch);

  Message& message = *watch.message;
  if (message.bytes != bytes || message.type.str() != type.str()) {
    const std::string theirs = message.type.str();
    call.group.self().local->mail.put_back(message);
    throw Error("the message from ", call.describe(sender), " with tag ", *request.tag, " is ",
                theirs, " but `like` is ", type.str());
  }
  std::copy_n(message.payload(), bytes, request.payload.data);
  Mailroom::acknowledge(message, call.member(sender).process);
  *request.next_token = 0;
}

}  // namespace jaxcoll
