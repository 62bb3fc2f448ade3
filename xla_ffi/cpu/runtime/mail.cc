#include "cpu/runtime/mail.h"

#include <vector>

#include "cpu/runtime/world.h"
#include "protocol/error.h"

namespace jaxcoll {
namespace {

// A link names a message in any process: the process's index, above the offset.
constexpr int kOffsetBits = 46;

uint64_t offset_of(const Message& message) {
  return reinterpret_cast<const std::byte*>(&message) - World::get().self().segment.at(0);
}

Message& follow(uint64_t link) {
  const Process& owner = World::get().process(static_cast<int>(link >> kOffsetBits));
  return *owner.segment.at<Message>(link & ((uint64_t{1} << kOffsetBits) - 1));
}

}  // namespace

void Mailroom::reclaim(bool thoroughly) {
  const auto release = [&](const Sent& sent) {
    if (!sent.message->received) return false;
    pool_.give(sent.block);
    in_flight_ -= sent.cost;
    return true;
  };
  while (!sent_.empty() && release(sent_.front())) sent_.pop_front();
  // A message that nobody takes must not pin those behind it, nor make every send scan them all.
  if (thoroughly || in_flight_ >= next_sweep_) {
    std::erase_if(sent_, release);
    next_sweep_ = 2 * in_flight_ + (size_t{1} << 20);
  }
}

bool Mailroom::try_reserve(size_t bytes) {
  const std::scoped_lock lock(mutex_);
  const auto fits = [&] { return in_flight_ + bytes <= kMaxBytesInFlight; };
  reclaim(!fits());
  if (!fits()) return false;
  in_flight_ += cost(bytes);
  return true;
}

Message& Mailroom::compose(size_t bytes) {
  const std::scoped_lock lock(mutex_);
  Block block;
  try {
    block = pool_.take(cost(bytes));
  } catch (const Error&) {
    in_flight_ -= cost(bytes);
    throw;
  }
  auto* message = new (World::get().self().segment.at(block.offset)) Message{};
  message->bytes = bytes;
  sent_.push_back({block, cost(bytes), message});
  return *message;
}

void Mailroom::post(Message& message, const Device& receiver) {
  const auto index = static_cast<uint64_t>(World::get().self().index);
  const uint64_t link = index << kOffsetBits | offset_of(message);
  uint64_t newest = 0;
  do {
    message.next = newest;
  } while (!receiver.endpoint.mail.compare_exchange_weak(newest, link));
  receiver.process.ring();
}

void Mailroom::collect(const Device& self) {
  if (self.endpoint.mail == 0) return;
  std::vector<Message*> newest_first;
  for (uint64_t link = self.endpoint.mail.exchange(0); link != 0;
       link = newest_first.back()->next) {
    newest_first.push_back(&follow(link));
  }
  for (; !newest_first.empty(); newest_first.pop_back()) {
    Message* message = newest_first.back();
    arrived_[{message->sender, message->tag}].push_back(message);
  }
  self.process.ring();  // a parked recv may want one of these
}

Message* Mailroom::take(const Device& self, int sender, int tag) {
  const std::scoped_lock lock(mutex_);
  collect(self);
  const auto queue = arrived_.find({sender, tag});
  if (queue == arrived_.end()) return nullptr;
  Message* message = queue->second.front();
  queue->second.pop_front();
  if (queue->second.empty()) arrived_.erase(queue);
  return message;
}

void Mailroom::put_back(Message& message) {
  const std::scoped_lock lock(mutex_);
  arrived_[{message.sender, message.tag}].push_front(&message);
}

void Mailroom::acknowledge(Message& message, const Process& sender) {
  message.received = true;
  sender.ring();
}

}  // namespace jaxcoll
