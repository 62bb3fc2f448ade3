// Starts steps on the current GPU.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/steps.h"

namespace jaxcoll::gpu {

// CUDA loads a kernel at its first use, and that can block behind another one that is waiting.
cudaError_t load_kernels();

cudaError_t launch_kernel(cudaStream_t stream, const Call& call, const Step& step, int blocks);

}  // namespace jaxcoll::gpu
