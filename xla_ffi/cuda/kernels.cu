#include "cuda/device/run.h"
#include "cuda/kernels.h"

namespace jaxcoll::gpu {
namespace {

constexpr int kLanes = 512;

template <typename Kind>
__global__ void __launch_bounds__(kLanes)
    kernel(const __grid_constant__ Call call, const __grid_constant__ Kind step) {
  run(Block(static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x)), call, step);
}

template <typename... Kinds>
cudaError_t load_all(const std::variant<Kinds...>*) {
  for (const void* function : {reinterpret_cast<const void*>(kernel<Kinds>)...}) {
    cudaFuncAttributes attributes;
    if (const cudaError_t error = cudaFuncGetAttributes(&attributes, function)) return error;
  }
  return cudaSuccess;
}

struct Launcher {
  cudaStream_t stream;
  const Call& call;
  int blocks;

  template <typename Kind>
  cudaError_t operator()(const Kind& step) const {
    void* arguments[] = {const_cast<Call*>(&call), const_cast<Kind*>(&step)};
    return cudaLaunchKernel(reinterpret_cast<const void*>(kernel<Kind>), dim3(blocks), dim3(kLanes),
                            arguments, 0, stream);
  }
};

}  // namespace

cudaError_t load_kernels() { return load_all(static_cast<const Step*>(nullptr)); }

cudaError_t launch_kernel(cudaStream_t stream, const Call& call, const Step& step, int blocks) {
  return std::visit(Launcher{stream, call, blocks}, step);
}

}  // namespace jaxcoll::gpu
