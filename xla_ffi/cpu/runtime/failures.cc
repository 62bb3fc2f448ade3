#include "cpu/runtime/failures.h"

#include <thread>

#include "cpu/runtime/device_state.h"
#include "protocol/faults.h"

namespace jaxcoll {
namespace {

// Long enough for every stalled device to have said so, and for a failure to have spread.
constexpr Time kSettle = 500 * kMillisecond;

template <typename Predicate>
std::optional<FailureRecord> find_failure(const Device& device, Predicate matches) {
  const auto& ring = device.endpoint.failures;
  const uint64_t count = device.endpoint.failure_count;
  for (uint64_t age = 1; age <= std::min<uint64_t>(count, ring.size()); ++age) {
    FailureRecord record;
    if (ring[(count - age) % ring.size()].read(record) && matches(record)) return record;
  }
  return std::nullopt;
}

std::optional<StallRecord> stall_of(const Call& call, int rank) {
  StallRecord stall;
  if (call.group.members[rank]->endpoint.stall.read(stall) && stall.group != 0) return stall;
  return std::nullopt;
}

std::vector<int> missing_ranks(const Call& call) {
  std::vector<int> ranks;
  for (int rank = 0; rank < call.group.size(); ++rank) {
    if (call.watch().peer(rank) == Watch::Peer::kMissing) ranks.push_back(rank);
  }
  return ranks;
}

// A device runs one launch at a time. So if a missing rank waits for this group in another launch,
// neither can ever finish, and there is no point in sitting out the timeout.
std::optional<Failure> deadlock(const Call& call, Time since) {
  std::optional<Failure> failure;
  bool all_elsewhere = true;
  for (const int rank : missing_ranks(call)) {
    const auto stall = stall_of(call, rank);
    if (!stall || stall->group != call.group.id) {
      all_elsewhere = false;
      continue;
    }
    since = std::max(since, stall->since);
    const bool is_same_program = call.site.is_on(stall->roster) &&
                                 (stall->call != call.group.call || stall->shapes == call.shapes);
    auto order = call.compare_launch(rank, stall->launch.number);
    if (!order && is_same_program) {
      order = stall->launch.strikes <=> call.launch.strikes;  // not paired yet
    }
    // Equal launch numbers prove nothing, since two programs can have one fingerprint.
    if (!order || (std::is_eq(*order) && !is_same_program)) {
      failure =
          Failure{cat("the ranks run different programs: ", call.describe(call.group.rank),
                      " is in ", signature(call), " but ", call.describe(rank), " is in ",
                      stall->signature.str(), ". All processes must launch the same function")};
    } else if (std::is_gt(*order)) {
      return Failure{cat(call.describe(rank), " skipped this call, ", signature(call),
                         ", or gave up on it, and waits in a later launch of the program")};
    } else {
      all_elsewhere = false;  // it is in this launch, or will fail and catch up
    }
  }
  if (failure) failure->dispute = since;
  // Only with everyone there does everyone learn of it, which lets all start afresh.
  return all_elsewhere ? failure : std::nullopt;
}

Failure timeout(const Call& call) {
  std::string who;
  std::string elsewhere;
  for (const int rank : missing_ranks(call)) {
    who += cat(who.empty() ? "" : ", ", call.describe(rank));
    const auto stall = rank != call.group.rank ? stall_of(call, rank) : std::nullopt;
    if (stall && elsewhere.empty()) {
      elsewhere = cat("; rank ", rank, " is waiting in ", stall->signature.str());
    }
  }
  // The rank that missed the launch gets this text too, and cannot tell skipping from being late.
  const bool may_lag = call.watch().is_collective() && !call.group.is_local;
  const char* const hint =
      ". A process that skipped this whole launch gets this error from its next launch of the "
      "program, and catches up with one more";
  return {cat(timed_out(settings.timeout), who.empty() ? "its peers" : who, " ",
              call.watch().purpose(), "; this rank is in ", signature(call), elsewhere,
              may_lag ? hint : "")};
}

}  // namespace

void log_failure(const Call& call, Time dispute, std::string_view cause) {
  Device& device = call.group.self();
  const std::scoped_lock lock(device.local->mutex);
  // A program with many pending ops must not push its first cause out of the ring.
  if (has_failed(device, call.scope, call.launch.number)) return;
  FailureRecord record{dispute, call.scope, call.launch.number, call.group.id, {}};
  record.cause.assign(cause);
  Endpoint& endpoint = device.endpoint;
  endpoint.failures[endpoint.failure_count % endpoint.failures.size()].write(record);
  ++endpoint.failure_count;
}

bool has_failed(const Device& device, uint64_t scope, uint32_t launch) {
  const auto matches = [&](auto& record) {
    return record.scope == scope && record.launch == launch;
  };
  return find_failure(device, matches).has_value();
}

std::optional<Failure> inherited_failure(const Call& call, int rank, Time since) {
  const auto record = find_failure(*call.group.members[rank], [&](const FailureRecord& failure) {
    // A peer's dispute ends only the waits that were under way: our next launch of its program may
    // have the very number that it failed in. It ends those of its group in whichever launch.
    if (failure.dispute != 0 && rank != call.group.rank) {
      if (since > failure.dispute) return false;
      if (failure.group == call.group.id) return true;
    }
    return failure.scope == call.scope &&
           call.compare_launch(rank, failure.launch) == std::strong_ordering::equal;
  });
  if (!record) return std::nullopt;
  return Failure{record->cause.str(), false, record->dispute};
}

std::optional<Failure> diagnose(const Call& call, Time since, Time waited) {
  const Watch& watch = call.watch();
  for (int rank = 0; rank < call.group.size(); ++rank) {
    if (rank != call.group.rank && watch.peer(rank) == Watch::Peer::kUnneeded) continue;
    if (auto failure = inherited_failure(call, rank, since)) return failure;
    Device& device = *call.group.members[rank];
    if (device.local != nullptr) continue;
    if (const auto end = device.process.how_ended()) {
      return Failure{cat(call.describe(rank), " is gone: ", *end)};
    }
  }
  const bool expired = static_cast<double>(waited) / kSecond > settings.timeout;
  if (watch.is_collective() && (expired || waited > kSettle)) {
    if (auto failure = deadlock(call, since)) return failure;
  }
  return expired ? std::optional(timeout(call)) : std::nullopt;
}

void settle_dispute(const Group& group, Time dispute) {
  const Time deadline = now() + 2 * kSettle;
  const auto await = [deadline](const auto& condition) {
    while (!condition() && now() < deadline)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
  };
  await([&] { return group.self().local->parked == 0; });
  group.self().endpoint.withdrawn = now();
  for (const Device* member : group.members) {
    await([&] { return member == nullptr || member->endpoint.withdrawn > dispute; });
  }
}

std::string signature(const Call& call) {
  const std::string& detail = call.placement.detail;
  return cat(call.placement.name, "(", call.operands,
             detail.empty() || call.operands.empty() ? "" : ", ", detail, ")");
}

}  // namespace jaxcoll
