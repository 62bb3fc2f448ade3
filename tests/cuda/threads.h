// Runs a kernel on host threads, one for each lane.
#pragma once

#include "cuda/steps.h"

namespace jaxcoll::gpu::test {

// The kernels stride over their grid, so a large grid is cut down to a few blocks.
void run_on_threads(const Call& call, const Step& step, int blocks);

}  // namespace jaxcoll::gpu::test
