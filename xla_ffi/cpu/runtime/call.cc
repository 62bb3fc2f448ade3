#include "cpu/runtime/call.h"

#include <sched.h>

#include <new>

#include "cpu/runtime/cores.h"
#include "cpu/runtime/device_state.h"
#include "cpu/runtime/engine.h"
#include "cpu/runtime/failures.h"
#include "protocol/hash.h"

#ifdef JAXCOLL_JITTER
// The native tests replace this, to put random delays into the protocols.
[[gnu::weak]] void jaxcoll_jitter() {}
#endif

namespace jaxcoll {
namespace {

// Parking costs three wake-ups, so polling must outlast those, or two ranks would take turns at
// being late. It must also end, since the peer may need this very thread.
constexpr Time kPoll = 300 * kMicrosecond;
constexpr Time kPollImminent = 3 * kMillisecond;
// With ops parked on this device already, the program runs out of order: let XLA post the rest.
constexpr Time kPollOutOfOrder = 20 * kMicrosecond;
constexpr Time kSpin = 4 * kMicrosecond;

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

Call::Call(Site& compiled, int device, int partition, int64_t run, uint64_t shape_hash)
    : site(compiled),
      placement(compiled.placement()),
      group(compiled.group(placement.locate(device, partition))),
      shapes(shape_hash),
      run_id(static_cast<uint32_t>(run)),
      launch(group.self().local->launches.enter(run_id)),
      scope(partition < 0 ? mix(group.mesh, group.rank) : group.mesh) {}

bool Call::poll() {
#ifdef JAXCOLL_JITTER
  jaxcoll_jitter();
#endif
  if (watch_->ready()) return true;
  const bool out_of_order = group.self().local->parked > 0;
  const Time start = now();
  for (Time waited = 0;; waited = now() - start) {
    if (group.is_crowded || waited > kSpin) {
      sched_yield();
    } else {
      for (int i = 0; i < 8; ++i) {
        relax();
        if (watch_->ready()) return true;
      }
    }
    if (watch_->ready()) return true;
    if (waited > (watch_->is_imminent() ? kPollImminent : out_of_order ? kPollOutOfOrder : kPoll)) {
      break;
    }
  }
  try {
    prepare_to_park();
  } catch (const Error& error) {
    fail({error.what()});
  }
  return false;
}

void Call::start(const std::function<Task(Call&)>& op) {
  try {
    if (is_stopping()) throw Error("the process is exiting");
    claim_core(group, launch.number);
    task_ = op(*this);
  } catch (const std::exception& error) {
    record({error.what()});
    done_ = true;
    return;
  }
  collect();
}

void Call::resume() {
  suspended_.resume();
  collect();
}

void Call::collect() {
  done_ = task_.await_ready();
  if (!done_) return;
  try {
    task_.await_resume();
  } catch (const std::bad_alloc&) {
    record({"out of memory"});
  } catch (const std::exception& error) {
    record({error.what()});
  }
  if (dispute_ != 0) settle_dispute(group, dispute_);
}

void Call::fail(const Failure& failure) {
  record(failure);
  throw Error(failure.cause);
}

void Call::record(const Failure& failure) {
  if (error_) return;
  const std::string subject = cat(placement.name, " on ", describe(group.rank));
  const std::string cause = failure.is_own ? cat(subject, ": ", failure.cause) : failure.cause;
  error_ = cat("jaxcoll: ", cause, failure.is_own ? "" : cat(" [this stopped ", subject, "]"));
  dispute_ = failure.dispute;
  group.self().local->launches.fail(run_id, failure.dispute != 0);
  log_failure(*this, failure.dispute, cause);
}

Device& Call::member(int rank) const {
  if (group.members[rank] == nullptr) {
    throw Error("rank ", rank, " is on another host, and this op needs shared memory");
  }
  return *group.members[rank];
}

std::string Call::describe(int rank) const {
  const Device* device = group.members[rank];
  return cat("rank ", rank, device != nullptr ? cat(" (device ", device->id, ")") : "");
}

std::optional<std::strong_ordering> Call::compare_launch(int rank, uint32_t number) const {
  if (number == launch.number) return std::strong_ordering::equal;
  return group.self().local->launches.compare(run_id, group.members[rank]->id, number);
}

}  // namespace jaxcoll
