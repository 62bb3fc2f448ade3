// Checks of traced arguments. They are constexpr so that device code can run the same ones.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "protocol/error.h"
#include "protocol/limits.h"

namespace jaxcoll {

struct Fault {
  enum Kind : uint8_t { kNone, kPeer, kChannel, kRange, kIndex, kNumRows };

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
    case Fault::kNone:
      break;
  }
  return "";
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
