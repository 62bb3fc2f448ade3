#include "cpu/runtime/cores.h"

#include <sched.h>

namespace jaxcoll {
namespace {

// In case the scheduler knows better and moves the thread back.
constexpr Time kRest = 20 * kMillisecond;

uint64_t mark(uint32_t launch, int core) { return uint64_t{launch} << 32 | (core + 1U); }

void step_aside(const Group& group, uint32_t launch) {
  thread_local Time last_move = 0;
  cpu_set_t allowed;
  if (now() - last_move < kRest || sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return;
  last_move = now();
  cpu_set_t vacant = allowed;
  for (const Device* member : group.members) {
    const uint64_t seen = member != nullptr ? member->endpoint.core.load() : 0;
    if (member != &group.self() && seen >> 32 == launch) {
      CPU_CLR(static_cast<uint32_t>(seen) - 1, &vacant);
    }
  }
  if (sched_setaffinity(0, sizeof(vacant), &vacant) == 0) {
    sched_setaffinity(0, sizeof(allowed), &allowed);
  }
}

}  // namespace

void claim_core(const Group& group, uint32_t launch) {
  std::atomic<uint64_t>& own = group.self().endpoint.core;
  const uint64_t here = mark(launch, sched_getcpu());
  if (group.is_crowded || own == here) return;
  own = here;
  for (const Device* member : group.members) {
    if (member != nullptr && member != &group.self() && member->endpoint.core == here) {
      step_aside(group, launch);
      own = mark(launch, sched_getcpu());
      return;
    }
  }
}

bool shares_core(const Group& group) {
  const auto here = static_cast<uint32_t>(mark(0, sched_getcpu()));
  return std::ranges::any_of(group.members, [&](const Device* member) {
    return member != nullptr && member != &group.self() &&
           static_cast<uint32_t>(member->endpoint.core) == here;
  });
}

}  // namespace jaxcoll
