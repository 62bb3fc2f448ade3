// What lies in GPU memory between kernels, and what every kernel is told about its call.
//
// Each word has one writer, and is polled only by the device whose memory holds it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/handles.h"
#include "protocol/limits.h"

namespace jaxcoll::gpu {

inline constexpr int kMaxDevices = 16;  // on one host. A GPU's index among them is its `seat`
inline constexpr int kMaxBlocks = 32;   // in a kernel that waits: all must be resident at once
inline constexpr int kMaxBuffers = 256;
inline constexpr int kMaxDims = 8;  // of a matmul operand
inline constexpr size_t kTileBytes = size_t{128} << 10;

using Mask = uint32_t;  // a bit for each rank, or for each seat

constexpr Mask bit(int index) { return Mask{1} << index; }
constexpr bool has(Mask mask, int index) { return (mask >> index & 1) != 0; }
constexpr size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
constexpr size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }
constexpr size_t round_up(size_t a, size_t b) { return divide_up(a, b) * b; }

// Why a kernel failed. The comments list the values that go with it.
enum class Why : uint8_t {
  kText,       // the call's detail, and values for it
  kFault,      // the fields of a Fault
  kNoOffer,    // seen, wanted, nanoseconds
  kNoData,     // the same
  kNoSignal,   // the same, and the channel
  kOtherCall,  // no values, like all that have no comment
  kNoAtomics,
};

inline constexpr int kCauseValues = 8;
inline constexpr int kTextWords = 48;

struct Cause {
  Why why;
  int peer = -1;
  int64_t values[kCauseValues] = {};
};

// A cause, stored as words that are each read and written atomically. A later launch may overwrite
// it while a peer still reads.
struct Failure {
  enum Field : uint8_t { kWhy, kRank, kPeer, kValues, kText = kValues + kCauseValues };
  static constexpr int kWords = int{kText} + kTextWords;

  uint64_t words[kWords];
  uint64_t launch;  // Written last, by the writer of the words, and orders them. 0: no failure
};

// The words by which a block of this device and the same block of one peer hand over tiles.
// device/link.h has the protocol.
struct alignas(128) Line {
  // Written by the peer.
  uint64_t stamp;      // mix(ticket, launch). Orders the next three. Says: my inbox is free
  uint64_t ticket;     // counts the peer's offers to this device
  uint64_t identity;   // of the peer's call
  uint64_t value;      // a number that the op compares between the two, such as num_rows
  uint64_t delivered;  // the last ticket of ours that the peer answered. Orders our inbox

  // Written and read by this device only.
  uint64_t offered;   // our last ticket
  uint64_t accepted;  // the peer's last ticket that we answered
};

// The head of one device's part of a symmetric buffer. All are indexed [seat][channel].
struct Window {
  uint64_t raised[kMaxDevices][kChannels];  // Written by the sender. Orders its earlier puts
  uint64_t sent[kMaxDevices][kChannels];    // by the owner: its copy of what it has raised
  uint64_t taken[kMaxDevices][kChannels];   // by the owner: what its waits have consumed
};

// The host fills it in. After that only this device's kernels touch it.
struct BufferEntry {
  Window* windows[kMaxDevices];  // by seat, as mapped here. The data follows each
  uint64_t bytes;
  LastHandle last;
};

// Where to look for a buffer's entry. It took the first that was free, for attempt = 0, 1, ...
constexpr int entry_for(int32_t id, int attempt) {
  return (id % kMaxBuffers + attempt) % kMaxBuffers;
}

// Where a put or get goes. Its first kernel writes this for the ones that follow on the stream.
struct Destination {
  std::byte* data;
  Window* mine;
  Window* theirs;
};

// Starts zeroed. The inboxes follow it: [seat][block][tile_bytes], each written by that peer.
struct alignas(256) Heap {
  Line lines[kMaxDevices][kMaxBlocks];
  Failure alarms[kMaxDevices];  // Written by that seat: the cause of a failure that began there
  uint64_t failed;  // the last launch that failed. The thread that sets it tells the host
  Destination destination;
  uint64_t buffer_ids[kMaxBuffers];  // Written by the host, after the entry. 0: none
  BufferEntry buffers[kMaxBuffers];
};

constexpr size_t heap_bytes(int seats, size_t tile_bytes) {
  return sizeof(Heap) + tile_bytes * seats * kMaxBlocks;
}

struct Call {
  Heap* heaps[kMaxDevices] = {};    // by seat, as mapped here: the mesh's devices on this host
  uint8_t seats[kMaxDevices] = {};  // by rank
  int rank = 0;
  int ranks = 1;
  Mask atomic_seats = 0;  // the GPUs whose memory this one can update atomically
  size_t tile_bytes = kTileBytes;
  uint64_t launch = 1;                // equal on all devices that run one program together; never 0
  uint64_t identity = 0;              // equal for calls that may meet
  int64_t timeout = 0;                // in nanoseconds
  const int32_t* position = nullptr;  // in the mesh, as the program computes it
  int32_t expected_position = 0;
  Failure* report = nullptr;       // in host memory. The host clears its `launch`
  uint64_t text[kTextWords] = {};  // the op's name, a newline and its detail

  constexpr int seat() const { return seats[rank]; }
  constexpr Heap& heap() const { return *heaps[seat()]; }
  constexpr Mask everyone() const { return bit(ranks) - 1; }
};

}  // namespace jaxcoll::gpu
