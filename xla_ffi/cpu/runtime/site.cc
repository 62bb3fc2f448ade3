#include "cpu/runtime/site.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>

#include "cpu/runtime/cgroups.h"
#include "cpu/runtime/network.h"
#include "protocol/hash.h"

namespace jaxcoll {
namespace {

std::atomic<uint64_t> sites_made{0};

int usable_cores() {
  cpu_set_t allowed;
  if (sched_getaffinity(getpid(), sizeof(allowed), &allowed) == 0) return CPU_COUNT(&allowed);
  return static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN));
}

}  // namespace

Site::Site(Placement placement, Marks marks, std::optional<Added> added)
    : placement_(std::move(placement)),
      marks_(marks),
      added_(std::move(added)),
      serial_(++sites_made),
      groups_(placement_.devices.size()) {
  // The devices of one process share this object, so any number will do for them.
  if (marks_.signature == 0) marks_.call = serial_;
}

const Group& Site::group(int position, bool is_one_device_program) {
  Lazy& lazy = groups_[position];
  if (!lazy.is_ready) {
    const std::scoped_lock lock(mutex_);
    if (!lazy.is_ready) {
      lazy.group = resolve(position);
      if (added_ || marks_.signature == 0) {
        lazy.group.program =
            std::make_shared<Program>(program_of(lazy.group, position, is_one_device_program));
      }
    }
    lazy.is_ready = true;
  }
  return lazy.group;
}

// Null if the device is on another host, or in another process before jaxcoll.initialize.
Device* Site::find(int position, int own_position) const {
  const bool is_foreign = added_ && added_->owners.at(position) != added_->owners.at(own_position);
  World& world = World::get();
  return is_foreign && !world.is_published() ? nullptr : world.find(placement_.devices[position]);
}

Program Site::program_of(const Group& group, int position, bool is_one_device_program) const {
  World& world = World::get();
  Program program{marks_, mix(marks_.signature, group.id), 0, false, {}, {}};
  if (added_) {
    program.executable = serial_;
    program.may_stop = added_->may_stop;
    for (const Device* member : group.members) {
      if (member->local != nullptr) program.devices.push_back(member->id);
    }
    for (const Process* process : group.processes) {
      if (process != &world.self()) program.peers.push_back(process->index);
    }
    for (const int id : placement_.members(position)) {
      const FarDevice* far = Network::find(id);
      if (far != nullptr && std::ranges::count(program.peers, far->process.index) == 0) {
        program.peers.push_back(far->process.index);
      }
    }
    return program;
  }
  for (const int id : placement_.devices) {
    const Device* device =
        !is_one_device_program || id == group.self().id ? world.find(id) : nullptr;
    if (device != nullptr && device->local != nullptr) program.devices.push_back(id);
  }
  // No other process must take such a launch for one of its own.
  program.signature = mix_all(world.self().segment.nonce(), program.devices);
  return program;
}

Group Site::resolve(int position) const {
  const Device* self = find(position, position);
  if (self == nullptr || self->local == nullptr) {
    throw Error("device ", placement_.devices[position], " is not a device of this process");
  }
  Group group;
  const std::vector<int32_t> ids = placement_.members(position);
  group.id = mix_all(1, ids);
  for (const int id : ids) {
    Device* device = find(placement_.locate(id, -1), position);
    if (device == nullptr && added_) continue;
    if (device == self) group.rank = group.size();
    group.members.push_back(device);
    group.far.push_back(device == nullptr ? Network::find(id) : nullptr);
    group.is_local &= device != nullptr && device->local != nullptr;
    if (device != nullptr && std::ranges::count(group.processes, &device->process) == 0) {
      group.processes.push_back(&device->process);
    }
  }
  group.allowed_digests = std::vector<std::atomic<uint64_t>>(group.size());

  int in_process = 0;
  int on_host = 0;
  for (int other = 0; other < std::ssize(placement_.devices); ++other) {
    const Device* device = find(other, position);
    on_host += device != nullptr ? 1 : 0;
    in_process += device != nullptr && device->local != nullptr ? 1 : 0;
  }
  // The first bound counts when launchers pin each process, the second when they do not.
  const int share =
      std::min(usable_cores() / std::max(in_process, 1),
               static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN)) / std::max(on_host, 1));
  group.is_crowded = share == 0;
  static const int quota = cpu_quota();
  group.is_rationed = quota < on_host;
  group.cores = std::max(std::min(share, quota / std::max(on_host, 1)), 1);
  return group;
}

}  // namespace jaxcoll
