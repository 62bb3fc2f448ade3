// The launches of this process: their numbers, when they are over, and which have failed.
//
// This file only keeps the books. notices.cc connects it to other processes and to the mail.
#pragma once

#include <set>
#include <tuple>

#include "cpu/runtime/launch.h"

namespace jaxcoll {

class Launches {
 public:
  // Called under this class's lock.
  class Listener {
   public:
    virtual ~Listener() = default;
    virtual void tell(int process, const Notice& notice) = 0;
    // The launch has failed on this device, which may be in another process.
    virtual void clean_up(LaunchId launch, int device) = 0;
  };

  enum class Stage : uint8_t { kAhead, kRunning, kOver };

  explicit Launches(Listener& listener) : listener_(listener) {}

  // The first of a process's devices to begin a launch gives it its number.
  std::shared_ptr<Launch> begin(const std::shared_ptr<const Program>& program, int device,
                                const Run& run);
  // The running launch that a call belongs to, if there is one.
  std::shared_ptr<Launch> find(const Marks& marks, int device, const Run& run);
  void end(Launch& launch, int device);
  // Also ends it on that device.
  void fail(Launch& launch, int device, const Failure& failure);
  void hear(const Notice& notice);

  Stage stage_of(LaunchId launch);
  // For launches that other processes take part in: whether it has failed in this one.
  bool has_failed(LaunchId launch);

  // Remembers that two programs of one signature meet, unless their earlier meetings forbid it.
  bool may_meet(int process, uint64_t signature, uint64_t our_digest, uint64_t their_digest);

 private:
  void end_stopped(const Program& next, const Run& run);
  void fail_on(Launch& launch, int device, const Failure& failure);
  void skip(LaunchId id, const Program& program, const Failure& failure);
  void close(Launch& launch);

  Listener& listener_;
  std::mutex mutex_;
  std::map<uint64_t, uint64_t> counts_;           // by signature
  std::vector<std::shared_ptr<Launch>> running_;  // oldest first
  std::multimap<LaunchId, Notice> early_;         // about launches that have not begun here

  std::set<LaunchId> failed_;  // a late peer may send in one of these at any time
  std::atomic<bool> has_failures_{false};
  std::set<std::tuple<int, uint64_t, uint64_t, uint64_t>> met_;  // the arguments of may_meet
};

}  // namespace jaxcoll
