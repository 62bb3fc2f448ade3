// What other ops build from messages.
#pragma once

#include "cpu/runtime/call.h"

namespace jaxcoll {

// A barrier for a group that shares no memory. Signals would not do: those of a failed launch stay,
// and would open the next barrier early.
Task meet_by_messages(Call& call, int32_t buffer);

}  // namespace jaxcoll
