// One process's shared memory: a sparse memfd that every process of the host maps whole.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

namespace jaxcoll {

struct Block {
  uint64_t offset = 0;  // in the owner's segment; 0 is no block
  size_t bytes = 0;
};

// Stays mapped until the process ends: peers and detached threads may be using it. A forked child
// does not inherit the mapping.
class Segment {
 public:
  static Segment create();
  // Nothing, unless that descriptor of that process is the segment with this nonce. Cloned virtual
  // machines can have equal boot ids, process ids and descriptors.
  static std::optional<Segment> open(int pid, int fd, uint64_t nonce);

  template <typename T = std::byte>
  T* at(uint64_t offset) const {
    return reinterpret_cast<T*>(base_ + offset);
  }
  size_t size() const { return size_; }
  int fd() const { return fd_; }
  uint64_t nonce() const { return nonce_; }

  // Backs a block with memory now, so that a shortage is an error rather than a later SIGBUS.
  void commit(Block block) const;
  // Returns a block's memory to the system; it reads as zeros afterwards.
  void discard(Block block) const;
  // For opened segments: whether the process that created this one still runs.
  bool creator_is_alive() const;

 private:
  Segment(int fd, size_t size, uint64_t nonce);

  std::byte* base_ = nullptr;
  size_t size_;
  int fd_;
  uint64_t nonce_;  // random, and part of the memfd's name
};

}  // namespace jaxcoll
