#include "cuda/streams.h"

#include "cuda/kernels.h"
#include "cuda/memory.h"

namespace jaxcoll::gpu {

void Streams::launch(const Step& step, int blocks) {
  require_cuda(launch_kernel(stream_, call_, step, blocks), "start a kernel");
}

void Streams::multiply(const Product& product) {
  if (around_gemm_) around_gemm_();
  gpu_.multiply(product, stream_);
  if (around_gemm_) around_gemm_();
}

void Streams::launch_aside(const Step& step, int blocks) {
  if (!side_) side_ = gpu_.side_of(stream_);
  order(stream_, side_->stream);
  require_cuda(launch_kernel(side_->stream, call_.without_results(), step, blocks),
               "start a kernel");
}

void Streams::join() {
  if (side_) order(side_->stream, stream_);
  side_.reset();
}

void Streams::raise(const std::string& reason) {
  join();
  Call failing = call_;
  const std::string text(reinterpret_cast<const char*>(call_.text));
  set_text(failing, text.substr(0, text.find('\n')), reason);
  require_cuda(launch_kernel(stream_, failing, Raise{}, 1), cat("report that ", reason).c_str());
}

// CUDA ties a wait to the event's latest record, so one event can be used again and again.
void Streams::order(cudaStream_t first, cudaStream_t second) const {
  cudaEvent_t event = side_.value_or(Gpu::Side{}).event;
  require_cuda(cudaEventRecord(event, first), "record an event");
  require_cuda(cudaStreamWaitEvent(second, event, 0), "order two streams");
}

}  // namespace jaxcoll::gpu
