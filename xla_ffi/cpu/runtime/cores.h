// Keeps the ranks of a launch on different cores.
#pragma once

#include "cpu/runtime/site.h"

namespace jaxcoll {

// The scheduler may wake two ranks on one core and leave them there for seconds while another
// idles, which halves a matmul's speed and makes each wait a context switch. So a rank that finds
// its core taken moves once. It stays free to run anywhere.
void claim_core(const Group& group, uint32_t launch);

// Whether another member was last seen on the core that this thread is on.
bool shares_core(const Group& group);

}  // namespace jaxcoll
