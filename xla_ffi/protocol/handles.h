// What every back end does with a symmetric buffer's handle before it touches the data.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/faults.h"
#include "protocol/requests.h"

namespace jaxcoll {

// One device's last op on one buffer. Within a launch, each op must take the handle that the last
// one returned: nothing else makes XLA run them in order.
struct LastHandle {
  uint64_t launch;
  uint32_t serial;

  // Takes the op's handle and writes the next one.
  constexpr Fault advance(uint64_t in_launch, const Access& access) {
    const bool is_reused = in_launch == launch && static_cast<uint32_t>(access.handle[1]) != serial;
    if (!is_reused) {
      launch = in_launch;
      access.next_handle[0] = access.handle[0];
      access.next_handle[1] = static_cast<int32_t>(++serial);
    }
    return {is_reused ? Fault::kHandleReused : Fault::kNone};
  }
};

constexpr Fault check_rows(const Rows& rows, size_t buffer_bytes) {
  if (rows.capacity * rows.row_bytes != buffer_bytes) return {Fault::kOtherShape};
  return check_range(*rows.offset, static_cast<int64_t>(rows.count), rows.capacity);
}

// Calls `use` with a zero of the unsigned type that has `bytes`. Sums wrap around alike with a sign
// and without, so fetch_add needs no other types.
template <typename Use>
constexpr void with_unsigned(size_t bytes, const Use& use) {
  switch (bytes) {
    case 1:
      return use(uint8_t{});
    case 2:
      return use(uint16_t{});
    case 4:
      return use(uint32_t{});
    default:
      return use(uint64_t{});
  }
}

}  // namespace jaxcoll
