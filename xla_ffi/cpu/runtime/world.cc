#include "cpu/runtime/world.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cpu/runtime/device_state.h"
#include "protocol/error.h"

namespace jaxcoll {

namespace {

std::atomic<bool> created{false};
std::atomic<bool> forked{false};

}  // namespace

void Process::wake(uint32_t bell) const {
  if (header().bell.compare_exchange_strong(bell, bell + 1)) {
    syscall(SYS_futex, &header().bell, FUTEX_WAKE, INT32_MAX, nullptr, nullptr, 0);
  }
}

void Process::sleep(uint32_t ticket, Time limit) const {
  const timespec span{limit / kSecond, limit % kSecond};
  syscall(SYS_futex, &header().bell, FUTEX_WAIT, ticket, &span, nullptr, 0);
}

std::optional<std::string> Process::how_ended() {
  if (header().life == Life::kExited) {
    return cat("process ", index, " (pid ", pid, ") ", header().last_words.str());
  }
  if (now() - seen_alive_ < 50 * kMillisecond) return std::nullopt;
  if (!segment.creator_is_alive()) {
    return cat("process ", index, " (pid ", pid, ") was killed or crashed");
  }
  seen_alive_ = now();
  return std::nullopt;
}

World& World::get() {
  if (forked) {
    throw Error("this process is a fork of one that uses jaxcoll. Start it afresh instead, as ",
                "multiprocessing's \"spawn\" method does");
  }
  static auto* const instance = new World;  // outlives the threads that use it
  return *instance;
}

World::World() : self_(Segment::create(), getpid()), heap_(self_.segment) {
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
  created = true;
}

bool World::exists() { return created; }

bool World::is_forked() { return forked; }

Device& World::local_device(int id) {
  if (const auto known = devices_.find(id); known != devices_.end()) return known->second;
  auto* endpoint = self_.segment.at<Endpoint>(heap_.allocate(sizeof(Endpoint)).offset);
  return devices_.emplace(id, Device{id, self_, *endpoint, new DeviceState(heap_)}).first->second;
}

Device* World::find(int id) {
  const std::scoped_lock lock(mutex_);
  return published_ && !devices_.contains(id) ? nullptr : &local_device(id);
}

std::vector<Device*> World::local_devices() {
  const std::scoped_lock lock(mutex_);
  std::vector<Device*> devices;
  for (auto& entry : devices_) {
    if (entry.second.local != nullptr) devices.push_back(&entry.second);
  }
  return devices;
}

Process& World::process(int index) {
  const std::scoped_lock lock(mutex_);
  return index == self_.index ? self_ : *others_.at(index);
}

Address World::publish(int process_index, const std::vector<int>& device_ids) {
  const std::scoped_lock lock(mutex_);
  Address address{self_.pid, self_.segment.fd(), self_.segment.nonce(), {}};
  for (const int id : device_ids) {
    const auto* endpoint = reinterpret_cast<std::byte*>(&local_device(id).endpoint);
    address.endpoints[id] = endpoint - self_.segment.at(0);
  }
  std::erase_if(devices_, [&](auto& entry) {
    return entry.second.local != nullptr && !address.endpoints.contains(entry.first);
  });
  self_.index = process_index;
  published_ = true;
  return address;
}

bool World::connect(int process_index, const Address& address) {
  const std::scoped_lock lock(mutex_);
  if (others_.contains(process_index)) return true;
  const std::optional<Segment> segment = Segment::open(address.pid, address.fd, address.nonce);
  if (!segment) return false;
  auto process = std::make_unique<Process>(*segment, address.pid);
  process->index = process_index;
  for (const auto& [id, offset] : address.endpoints) {
    devices_.emplace(id, Device{id, *process, *process->segment.at<Endpoint>(offset), nullptr});
  }
  others_[process_index] = std::move(process);
  return true;
}

std::vector<Process*> World::others() {
  const std::scoped_lock lock(mutex_);
  std::vector<Process*> processes;
  processes.reserve(others_.size());
  for (const auto& entry : others_) processes.push_back(entry.second.get());
  return processes;
}

}  // namespace jaxcoll
