// How a failure reaches other ranks, and why a wait will never end.
//
// XLA tells peers nothing. So each device logs its failures in shared memory, and a waiting op
// reads the logs of those it waits for. A failure thus spreads exactly as far as it is depended on.
#pragma once

#include <optional>
#include <string_view>

#include "cpu/runtime/call.h"

namespace jaxcoll {

void log_failure(const Call& call, Time dispute, std::string_view cause);

// Whether `device` has failed in this launch.
bool has_failed(const Device& device, uint64_t scope, uint32_t launch);

// The failure in the log of `rank` that also ends `call`, which has been waiting since `since`.
std::optional<Failure> inherited_failure(const Call& call, int rank, Time since);

// Why a parked call should stop waiting, if it should.
std::optional<Failure> diagnose(const Call& call, Time since, Time waited);

// After a dispute, waits briefly until all members have withdrawn their calls. Otherwise this
// rank's next call could meet one that the dispute should have ended.
void settle_dispute(const Group& group, Time dispute);

// What `call` looks like in a message.
std::string signature(const Call& call);

}  // namespace jaxcoll
