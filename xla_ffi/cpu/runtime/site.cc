#include "cpu/runtime/site.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <unordered_map>

#include "cpu/runtime/cgroups.h"
#include "protocol/hash.h"

namespace jaxcoll {
namespace {

struct Counters {
  std::mutex mutex;
  uint64_t serial = 0;
  std::unordered_map<uint64_t, uint64_t> ordinals;
  std::shared_ptr<Roster> roster = std::make_shared<Roster>();
};

Counters& counters() {
  static auto* const instance = new Counters;
  return *instance;
}

int usable_cores() {
  cpu_set_t allowed;
  if (sched_getaffinity(getpid(), sizeof(allowed), &allowed) == 0) return CPU_COUNT(&allowed);
  return static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN));
}

}  // namespace

void restart_ordinals() {
  const std::scoped_lock lock(counters().mutex);
  counters().ordinals.clear();
  counters().roster = std::make_shared<Roster>();
}

Site::Site(Placement placement)
    : placement_(std::move(placement)), groups_(placement_.devices.size()) {
  const std::scoped_lock lock(counters().mutex);
  serial_ = counters().serial++;
  ordinal_ = counters().ordinals[placement_.site]++;
  roster_ = counters().roster;
  (*roster_)[placement_.site / 64 % roster_->size()] |= uint64_t{1} << placement_.site % 64;
}

Roster Site::roster() const {
  const std::scoped_lock lock(counters().mutex);
  return *roster_;
}

bool Site::is_on(const Roster& roster) const {
  return (roster[placement_.site / 64 % roster.size()] >> placement_.site % 64 & 1) != 0;
}

const Group& Site::group(int position) {
  Lazy& lazy = groups_[position];
  if (!lazy.is_ready) {
    const std::scoped_lock lock(mutex_);
    if (!lazy.is_ready) lazy.group = resolve(position);
    lazy.is_ready = true;
  }
  return lazy.group;
}

Group Site::resolve(int position) const {
  World& world = World::get();
  const std::vector<int32_t> ids = placement_.members(position);
  Group group;
  group.rank = placement_.rank_of[position];
  group.id = mix_all(1, ids);
  group.mesh = mix_all(2, placement_.devices);
  for (const int id : ids) {
    Device* device = world.find(id);
    group.members.push_back(device);
    group.is_local &= device != nullptr && device->local != nullptr;
    if (device != nullptr && std::ranges::count(group.processes, &device->process) == 0) {
      group.processes.push_back(&device->process);
    }
  }
  if (group.members[group.rank] == nullptr || group.self().local == nullptr) {
    throw Error("device ", ids[group.rank], " is not a device of this process");
  }
  // Within a process the sites themselves are shared, so nothing has to be counted alike.
  group.call = group.is_local ? mix(3, serial_) : mix(placement_.site, ordinal_);

  int in_process = 0;
  int on_host = 0;
  for (const int id : placement_.devices) {
    const Device* device = world.find(id);
    on_host += device != nullptr ? 1 : 0;
    in_process += device != nullptr && device->local != nullptr ? 1 : 0;
  }
  // The first bound counts when launchers pin each process, the second when they do not.
  const int share =
      std::min(usable_cores() / std::max(in_process, 1),
               static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN)) / std::max(on_host, 1));
  group.is_crowded = share == 0;
  static const int quota = cpu_quota();
  group.cores = std::max(std::min(share, quota / std::max(on_host, 1)), 1);
  return group;
}

}  // namespace jaxcoll
