// The stated limits. docs/errors.md lists them for users.
#pragma once

#include <cstddef>

namespace jaxcoll {

inline constexpr int kMaxRanks = 256;         // in one group
inline constexpr int kChannels = 1024;        // for each buffer, sender and receiver
inline constexpr size_t kMaxPending = 16384;  // collectives at once on one device
inline constexpr size_t kMaxBytesInFlight = size_t{1}
                                            << 30;  // sent by one device, not yet received
inline constexpr size_t kMessageBytesKept = size_t{128} << 20;  // by one device, once received
inline constexpr size_t kStagingBytes = size_t{16} << 20;       // for each device

}  // namespace jaxcoll
