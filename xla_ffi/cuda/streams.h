// Queues one op's steps on XLA's stream. It never waits for the GPU, so a graph can capture it.
#pragma once

#include <functional>

#include "cuda/gpu.h"

namespace jaxcoll::gpu {

class Streams : public Queue {
 public:
  // `around_gemm` runs before and after each GEMM is queued.
  Streams(Gpu& gpu, cudaStream_t stream, const Call& call, std::function<void()> around_gemm = {})
      : gpu_(gpu), stream_(stream), call_(call), around_gemm_(std::move(around_gemm)) {}

  void launch(const Step& step, int blocks) override;
  void multiply(const Product& product) override;
  void launch_aside(const Step& step, int blocks) override;
  void join() override;

  // Fails the launch for a reason found on the host. Only a kernel can tell the peers.
  void raise(const std::string& reason);

 private:
  void order(cudaStream_t first, cudaStream_t second) const;

  Gpu& gpu_;
  cudaStream_t stream_;
  const Call& call_;
  const std::function<void()> around_gemm_;
  std::optional<Gpu::Side> side_;  // while it has work that the stream has not waited for
};

}  // namespace jaxcoll::gpu
