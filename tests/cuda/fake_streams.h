// Streams, events and graphs on the host, for the stand-ins of CUDA, cuBLASLt and XLA.
//
// Work runs as late as it can, only if a waiting thread needs it, and in the least helpful order
// that its dependencies allow. So one that is missing gives wrong numbers every time.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <functional>
#include <memory>
#include <string>

namespace fake {

// Tests set them through `fake_set`, and emulate.py says what they do.
struct Knobs {
  std::atomic<int> side_first{0};
  std::atomic<int> dropped_wait{-1};
  std::atomic<int> graphs{0};
  std::atomic<int> overlap{0};
  std::atomic<int> no_sync{0};
  std::atomic<int> peer_access{1};
  std::atomic<int> atomics{1};
};

inline Knobs knobs;
inline thread_local int current_device = -1;
inline thread_local int waits_in_this_call = 0;

// `name` goes to the log of device 0.
cudaError_t enqueue(cudaStream_t stream, const std::string& name, std::function<void()> work);
void log(const std::string& name);

struct Node;
using Graph = std::shared_ptr<Node>;

void begin_capture(cudaStream_t stream);
// Null if the capture was invalid, or has left a stream unjoined.
Graph end_capture(cudaStream_t stream);
void replay(const Graph& graph, cudaStream_t stream);

}  // namespace fake
