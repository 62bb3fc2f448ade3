// What a process keeps privately for each of its devices.
#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <vector>

#include "cpu/runtime/buffers.h"
#include "cpu/runtime/heap.h"
#include "cpu/runtime/launches.h"
#include "cpu/runtime/mail.h"

namespace jaxcoll {

// A failed collective's slot and blocks, which a stalled process may still touch.
struct Abandoned {
  Slot* slot;
  std::vector<Block> blocks;
};

struct alignas(64) DeviceState {
  explicit DeviceState(Heap& heap) : pool(heap, kStagingBytes / 2), mail(heap) {}

  Pool pool;
  std::atomic<size_t> eager_bytes{0};  // the two halves of the staging memory, as far as in use
  std::atomic<size_t> lane_bytes{0};
  std::atomic<int> parked{0};
  std::array<std::atomic<bool>, kMaxPending> claimed{};  // for each slot
  Launches launches;
  BufferTable buffers;
  Mailroom mail;

  std::mutex mutex;  // for `abandoned`, and for writing the failure log
  std::vector<Abandoned> abandoned;
};

}  // namespace jaxcoll
