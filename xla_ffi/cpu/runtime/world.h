// The processes and devices of this host, as this process sees them.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "cpu/runtime/heap.h"
#include "cpu/runtime/shared.h"

namespace jaxcoll {

class Process {
 public:
  Process(const Segment& mapped, int process_id) : segment(mapped), pid(process_id) {}

  ProcessHeader& header() const { return *segment.at<ProcessHeader>(0); }
  // To be called after every write that an op in this process may be waiting for.
  void ring() const {
    if (const uint32_t bell = header().bell; bell % 2 != 0) wake(bell);
  }
  // To be called before the last look at what a thread waits for. Returns the ticket for `sleep`.
  uint32_t listen() const { return header().bell |= 1; }
  // Returns at the first ring since `listen`, or when `limit` has passed.
  void sleep(uint32_t ticket, Time limit) const;
  // For other processes: how this one ended, if it has.
  std::optional<std::string> how_ended();

  const Segment segment;
  const int pid;
  int index = 0;                     // jax.process_index()
  std::atomic<bool> readable{true};  // by process_vm_readv

 private:
  void wake(uint32_t bell) const;

  std::atomic<Time> seen_alive_{0};
};

struct DeviceState;

struct Device {
  int id;  // jax.Device.id
  Process& process;
  Endpoint& endpoint;
  DeviceState* local;  // null in other processes
};

// What another process needs in order to connect to this one.
struct Address {
  int pid;
  int fd;
  uint64_t nonce;
  std::map<int, uint64_t> endpoints;  // offsets by device id
};

class World {
 public:
  // Creates the heap on first use. Throws in a forked child.
  static World& get();
  static bool exists();
  // Whether this process is a fork of one that had a heap. That heap stays the parent's alone.
  static bool is_forked();

  Process& self() { return self_; }
  Heap& heap() { return heap_; }

  // Null on another host. Until `publish`, every device counts as one of this process.
  Device* find(int id);
  std::vector<Device*> local_devices();
  Process& process(int index);
  bool is_published() const { return published_; }

  Address publish(int process_index, const std::vector<int>& device_ids);
  // False if the process is not on this host.
  bool connect(int process_index, const Address& address);
  std::vector<Process*> others();

 private:
  World();
  Device& local_device(int id);

  Process self_;
  Heap heap_;
  std::mutex mutex_;
  std::atomic<bool> published_{false};
  std::map<int, std::unique_ptr<Process>> others_;
  std::map<int, Device> devices_;
};

}  // namespace jaxcoll
