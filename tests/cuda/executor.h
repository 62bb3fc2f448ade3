// Where the harness runs its ranks: on host threads, or as groups of blocks on one GPU.
#pragma once

#include <functional>

#include "cuda/plan.h"

namespace jaxcoll::gpu::test {

// A rank's queue. Each step runs under `call` as it is when the step is queued.
struct RankQueue : Queue {
  Call call;
};

// Zeroed, aligned to 256 bytes, and open to both the host and the ranks.
std::byte* allocate_shared(size_t bytes);
void free_shared(std::byte* data);

// Runs what `program` queues for each rank, all ranks at once, and returns when all are done.
void execute(int ranks, const std::function<void(RankQueue&, int rank)>& program);

}  // namespace jaxcoll::gpu::test
