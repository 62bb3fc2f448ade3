// Bounded waiting, and how a failure reaches the host and the other devices.
//
// Nothing traps, since that would end the CUDA context. A failing device writes its cause, an
// `alarm`, to every peer's heap. It names the launch, so later launches ignore it and nobody clears
// it.
#pragma once

#include "cuda/device/atomics.h"
#include "cuda/state.h"
#include "protocol/faults.h"

namespace jaxcoll::gpu {

template <typename Words>
JAXCOLL_DEVICE void record(Failure& to, uint64_t launch, const Words& word) {
  JAXCOLL_KEEP_LOOP
  for (int i = 0; i < Failure::kWords; ++i) store(to.words[i], word(i));
  release(to.launch, launch);
}

// Returns whether this is the device's first failure in the launch.
template <typename Words>
JAXCOLL_DEVICE bool tell_host(const Call& call, const Words& word) {
  if (swap_in(call.heap().failed, call.launch) == call.launch) return false;
  if (acquire(call.report->launch) == 0) record(*call.report, call.launch, word);
  return true;
}

// Returns false, so that a check can end with it. Any number of lanes may call it.
JAXCOLL_DEVICE __attribute__((noinline)) inline bool fail(const Call& call, const Cause& cause) {
  const auto word = [&](int i) -> uint64_t {
    if (i >= Failure::kText) return call.text[i - Failure::kText];
    if (i >= Failure::kValues) return cause.values[i - Failure::kValues];
    if (i == Failure::kWhy) return static_cast<uint64_t>(cause.why);
    return i == Failure::kRank ? call.rank : cause.peer;
  };
  if (!tell_host(call, word)) return false;
  JAXCOLL_KEEP_LOOP
  for (Heap* heap : call.heaps) {
    if (heap != nullptr) record(heap->alarms[call.seat()], call.launch, word);
  }
  return false;
}

JAXCOLL_DEVICE inline bool fail(const Call& call, const Fault& fault) {
  return fail(call, Cause{Why::kFault, -1, {fault.kind, fault.value, fault.limit, fault.count}});
}

JAXCOLL_DEVICE inline bool passes(const Call& call, const Fault& fault) {
  return !fault || fail(call, fault);
}

// Whether the launch has failed on `seat`. If so, it now has here too, with the same cause.
JAXCOLL_DEVICE __attribute__((noinline)) inline bool is_alarmed(const Call& call, int seat) {
  Failure& alarm = call.heap().alarms[seat];
  if (load(alarm.launch) != call.launch || acquire(alarm.launch) != call.launch) return false;
  tell_host(call, [&](int i) { return load(alarm.words[i]); });
  return true;
}

JAXCOLL_DEVICE inline bool has_failed(const Call& call) {
  return load(call.heap().failed) == call.launch;
}

// Every kernel starts with this: after a failure, operands may be garbage and must not be sent.
template <typename Team>
JAXCOLL_DEVICE bool may_start(const Team& team, const Call& call) {
  bool ok = true;
  for (int seat = team.lane; seat < kMaxDevices; seat += team.lanes) {
    ok = ok && !is_alarmed(call, seat);
  }
  if (team.lane == 0) {
    ok = ok && !has_failed(call) &&
         (*call.position == call.expected_position || fail(call, Fault{Fault::kMoved, -1}));
  }
  return team.all(ok);
}

// Polls until `ready()`, an alarm or the timeout. `late()` gives the cause of a timeout.
template <typename Ready, typename Late>
JAXCOLL_DEVICE bool await(const Call& call, const Ready& ready, const Late& late) {
  constexpr int kPollsBetweenChecks = 64;
  if (ready()) return true;
  const int64_t start = nanoseconds();
  while (true) {
    // Read before polling, so that a thread that was descheduled polls again before it gives up.
    const bool is_late = nanoseconds() - start > call.timeout;
    JAXCOLL_KEEP_LOOP
    for (int i = 0; i < kPollsBetweenChecks; ++i) {
      if (ready()) return true;
      relax();
    }
    JAXCOLL_KEEP_LOOP
    for (int seat = 0; seat < kMaxDevices; ++seat) {
      if (is_alarmed(call, seat)) return false;
    }
    if (has_failed(call)) return false;
    if (is_late) {
      Cause cause = late();
      cause.values[2] = call.timeout;
      return fail(call, cause);
    }
  }
}

}  // namespace jaxcoll::gpu
