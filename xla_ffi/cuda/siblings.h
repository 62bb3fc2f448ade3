// Lets the threads that drive this process's GPUs wait for each other.
//
// Loading a kernel or allocating can block in the driver until another GPU is idle. If a kernel
// spins there for the one that this thread has yet to queue, neither goes on.
#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>

#include "cuda/state.h"

namespace jaxcoll::gpu {

// The number of a launch, once all of `seats` have come for it. XLA has then loaded the program and
// built its graphs on each. After `seconds` it goes on without them, as the kernels have their own
// timeout. The run id only says which threads belong together.
LaunchId count_launch(uint64_t signature, int64_t run_id, int seat, Mask seats, double seconds);

// Keeps the GPUs in step while each runs one collective for the first time, which is when libraries
// load their kernels.
class FirstRun {
 public:
  bool is_over(int seat);
  void meet(int seat, Mask seats);
  // Meets once more, and never again.
  void end(int seat, Mask seats);

 private:
  void advance(int seat, Mask seats, bool is_last);

  std::mutex mutex_;
  std::condition_variable advanced_;
  int steps_[kMaxDevices] = {};
};

}  // namespace jaxcoll::gpu
