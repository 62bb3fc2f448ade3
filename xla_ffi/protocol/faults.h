// What an op can find wrong at run time, and the words for it. The checks are constexpr so that
// device code can run the same ones.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "protocol/error.h"
#include "protocol/limits.h"

namespace jaxcoll {

struct Fault {
  // `explain` shows what the three numbers mean for each kind.
  enum Kind : uint8_t {
    kNone,
    kPeer,
    kChannel,
    kRange,
    kIndex,
    kNumRows,
    kOtherNumRows,
    kOtherRows,
    kWrittenTwice,
    kFreed,
    kNotInMesh,
    kHandleReused,
    kOtherShape,
    kMoved,
  };

  Kind kind = kNone;
  int64_t value = 0;
  int64_t limit = 0;
  int64_t count = 0;

  constexpr explicit operator bool() const { return kind != kNone; }
};

constexpr Fault check_below(Fault::Kind kind, int64_t value, int64_t limit) {
  return value >= 0 && value < limit ? Fault{} : Fault{kind, value, limit};
}

constexpr Fault check_peer(int64_t peer, int ranks) {
  return check_below(Fault::kPeer, peer, ranks);
}

constexpr Fault check_channel(int64_t channel) {
  return check_below(Fault::kChannel, channel, kChannels);
}

constexpr Fault check_range(int64_t offset, int64_t count, size_t capacity) {
  const auto limit = static_cast<int64_t>(capacity);
  const bool fits = offset >= 0 && count >= 0 && offset <= limit - count;
  return fits ? Fault{} : Fault{Fault::kRange, offset, limit, count};
}

constexpr Fault check_num_rows(int64_t rows, int64_t capacity) {
  return check_below(Fault::kNumRows, rows, capacity + 1);
}

constexpr Fault check_same_num_rows(int rank, int64_t theirs, int64_t ours) {
  return theirs == ours ? Fault{} : Fault{Fault::kOtherNumRows, rank, ours, theirs};
}

constexpr Fault check_rows_from(int rank, int64_t sent, int64_t expected) {
  return sent == expected ? Fault{} : Fault{Fault::kOtherRows, rank, expected, sent};
}

inline std::string explain(const Fault& fault) {
  switch (fault.kind) {
    case Fault::kPeer:
      return cat("peer ", fault.value, " is out of range for a group of ", fault.limit);
    case Fault::kChannel:
      return cat("channel ", fault.value, " is out of range: there are ", fault.limit);
    case Fault::kRange:
      return cat(fault.count, " rows at offset ", fault.value, " are out of range for an array of ",
                 fault.limit, " rows");
    case Fault::kIndex:
      return cat("row ", fault.value, " is out of range for ", fault.limit, " rows");
    case Fault::kNumRows:
      return cat("num_rows=", fault.value, " is out of range: a has ", fault.limit - 1, " rows");
    case Fault::kOtherNumRows:
      return cat("num_rows is ", fault.limit, " here but ", fault.count, " on rank ", fault.value,
                 "; it must be equal on all ranks");
    case Fault::kOtherRows:
      return cat("rank ", fault.value, " sends ", fault.count, " rows but this rank expects ",
                 fault.limit);
    case Fault::kWrittenTwice:
      return cat("row ", fault.value, " of the output would be written twice");
    case Fault::kFreed:
      return "the buffer has been freed, or was not created on this device";
    case Fault::kNotInMesh:
      return cat("peer ", fault.value, " is not in the mesh that the buffer was created on");
    case Fault::kHandleReused:
      return "this handle of the buffer was used twice in one run, so the order of the ops is "
             "undefined. Pass each op the handle that the previous op returned";
    case Fault::kOtherShape:
      return "the handle is of a buffer with another shape or dtype";
    case Fault::kMoved:  // a kernel does not know its device's id, and gives -1
      return cat(fault.value < 0 ? "this device" : cat("device ", fault.value),
                 " is not where this program was lowered to find it. To run a stored program on ",
                 "other devices, use jaxcoll.export and jaxcoll.deserialize");
    case Fault::kNone:
      break;
  }
  return "";
}

// The start of a timeout's text. What the op waited for follows.
inline std::string timed_out(double seconds) {
  return cat("timed out after ", seconds, " s (JAXCOLL_TIMEOUT) waiting for ");
}

// Replaces each "{}" with the next value.
inline std::string fill_in(std::string text, std::span<const int32_t> values) {
  for (const int32_t value : values) {
    const size_t hole = text.find("{}");
    if (hole != std::string::npos) text.replace(hole, 2, std::to_string(value));
  }
  return text;
}

inline void require(const Fault& fault) {
  if (fault) throw Error(explain(fault));
}

}  // namespace jaxcoll
