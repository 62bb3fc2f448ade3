// One compiled custom call, and its identity across devices and processes.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "cpu/runtime/world.h"
#include "protocol/placement.h"

namespace jaxcoll {

// One device's view of its group at one site.
struct Group {
  std::vector<Device*> members;     // by rank; null on another host
  std::vector<Process*> processes;  // of the members, each once
  int rank = 0;
  uint64_t id = 0;          // a hash of the members
  uint64_t mesh = 0;        // a hash of all devices of the launch
  uint64_t call = 0;        // which compiled call
  bool is_local = true;     // all members are in this process
  bool is_crowded = false;  // ranks outnumber cores
  int cores = 1;            // this rank's share

  int size() const { return static_cast<int>(members.size()); }
  Device& self() const { return *members[rank]; }
};

// XLA makes one for each thunk, after inlining, and all local devices share it.
class Site {
 public:
  explicit Site(Placement placement);

  const Placement& placement() const { return placement_; }
  const Group& group(int position);

  // The sites of this one's program, and possibly others.
  Roster roster() const;
  bool is_on(const Roster& roster) const;

 private:
  struct Lazy {
    std::atomic<bool> is_ready{false};
    Group group;
  };

  Group resolve(int position) const;

  Placement placement_;
  uint64_t serial_;   // unique in this process
  uint64_t ordinal_;  // among the executable's sites that look alike
  std::shared_ptr<Roster> roster_;
  std::mutex mutex_;
  std::vector<Lazy> groups_;
};

// Restarts the ordinals and the roster. To be called between compilations, while none is running.
void restart_ordinals();

}  // namespace jaxcoll
