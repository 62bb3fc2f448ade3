// Messages between devices. They lie in the sender's heap, and outlast its program and its process.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <utility>

#include "cpu/runtime/heap.h"
#include "cpu/runtime/shared.h"

namespace jaxcoll {

struct Device;
class Process;

// The payload follows. All but `received` is written by the sender before it posts the message.
struct alignas(64) Message {
  uint64_t next;   // the message posted to the same device before this one
  uint64_t scope;  // of the sender's launch
  uint64_t bytes;
  int32_t sender;  // a device id
  int32_t tag;
  uint32_t launch;
  std::atomic<bool> received;  // by the receiver; orders its reads
  Text<211> type;              // dtype and shape

  std::byte* payload() { return reinterpret_cast<std::byte*>(this + 1); }
};

// One device's outgoing and incoming messages.
class Mailroom {
 public:
  explicit Mailroom(Heap& heap) : pool_(heap, size_t{128} << 20) {}

  // Counts a message as in flight, unless that would exceed the limit.
  bool try_reserve(size_t bytes);
  // After a reservation: memory for the message, which is to be filled and posted.
  Message& compose(size_t bytes);
  void post(Message& message, const Device& receiver);

  // Removes and returns the oldest message from `sender` with this tag, if there is one.
  Message* take(const Device& self, int sender, int tag);
  void put_back(Message& message);
  static void acknowledge(Message& message, const Process& sender);

 private:
  struct Sent {
    Block block;
    size_t cost;
    Message* message;
  };

  static size_t cost(size_t bytes) { return sizeof(Message) + bytes; }
  void reclaim(bool thoroughly);
  void collect(const Device& self);

  Pool pool_;
  std::mutex mutex_;
  std::deque<Sent> sent_;
  size_t in_flight_ = 0;
  size_t next_sweep_ = 0;
  std::map<std::pair<int, int>, std::deque<Message*>> arrived_;  // by sender and tag
};

}  // namespace jaxcoll
