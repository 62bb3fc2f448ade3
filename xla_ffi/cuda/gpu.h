// One of this process's GPUs: its heap, its view of its peers, and the ops that it runs.
#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "cuda/cublas.h"
#include "cuda/plan.h"
#include "protocol/placement.h"

namespace jaxcoll::gpu {

struct Options {
  std::atomic<double> timeout = 300;
  std::atomic<bool> defers_errors = false;
};

inline Options options;

class Gpu {
 public:
  using Work = std::function<void(Queue&, const Call&)>;

  // `id` is the jax.Device id, and `seats` the number of GPUs on the host. A Gpu lasts until exit.
  static Gpu& open(int ordinal, int id, int seat, int seats);
  static Gpu& at(int ordinal);

  int ordinal() const { return ordinal_; }
  uintptr_t heap() const { return reinterpret_cast<uintptr_t>(heap_); }

  // `address` is the peer's heap, as this GPU sees it. A GPU is its own peer too.
  void connect(int id, int seat, uintptr_t address, bool has_atomics);
  void start_cublas();

  // `windows` is by seat.
  void add_buffer(int32_t id, size_t bytes, const std::map<int, uintptr_t>& windows);
  // Once this returns, no kernel of this GPU touches the buffer.
  void remove_buffer(int32_t id);
  void read_buffer(int32_t id, std::byte* to, size_t bytes);

  // Waits for the queued ops, and returns the failure that deferred errors have kept back.
  std::optional<std::string> drain();

  // The parts of a call that follow from the placement.
  Call place(const Placement& placement);
  // Chooses the algorithms for the GEMMs of `work` ahead of its first run, and queues nothing.
  void rehearse(const Call& call, const Work& work);
  // Queues `work`, and `after` if errors are deferred. Throws with the launch's first failure.
  void run(cudaStream_t stream, const Call& call, const Work& work, const Work& after);

 private:
  class Streams;

  struct Peer {
    int seat;
    Heap* heap;
    bool has_atomics;
  };

  struct Buffer {
    int32_t id = 0;
    const std::byte* data = nullptr;
    size_t bytes = 0;
  };

  Gpu(int ordinal, int id, int seat, int seats);
  Cublas& cublas();

  const int ordinal_;
  const int id_;
  const int seat_;
  Heap* heap_ = nullptr;
  Failure* report_ = nullptr;

  std::mutex tables_;  // never held while waiting for a kernel
  std::map<int, Peer> peers_;
  std::array<Buffer, kMaxBuffers> buffers_;  // in step with the heap's

  std::mutex gemms_;
  std::optional<Cublas> cublas_;

  std::mutex running_;  // ops share the heap, so they run one at a time
  uint64_t failed_launch_ = 0;
  cudaStream_t last_stream_ = nullptr;
  cudaStream_t aside_ = nullptr;
  cudaEvent_t handover_ = nullptr;  // between the two streams
  cudaEvent_t done_ = nullptr;      // follows the last op
};

}  // namespace jaxcoll::gpu
