// The CUDA back end: queues an op's kernels on XLA's stream.
#include <algorithm>
#include <map>
#include <mutex>

#include "cuda/gpu.h"
#include "cuda/memory.h"
#include "handlers/entry.h"
#include "protocol/hash.h"

namespace jaxcoll {
namespace {

constexpr double kLongestTimeout = 1e9;  // seconds; it must fit in 63 bits of nanoseconds

class CudaInstance : public Instance {
 public:
  explicit CudaInstance(Attributes read) : attributes(std::move(read)) {}

  gpu::Call call_on(gpu::Gpu& device) {
    const std::scoped_lock lock(mutex_);
    auto found = calls_.find(device.ordinal());
    if (found == calls_.end()) {
      found = calls_.emplace(device.ordinal(), device.place(attributes.placement)).first;
    }
    return found->second;
  }

  const Attributes attributes;

 private:
  std::mutex mutex_;
  std::map<int, gpu::Call> calls_;
};

cudaStream_t stream_of(const Frame& frame) {
  const XLA_FFI_Api* api = frame.raw()->api;
  XLA_FFI_Stream_Get_Args args{XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame.raw()->ctx,
                               nullptr};
  if (XLA_FFI_Error* error = api->XLA_FFI_Stream_Get(&args)) {
    XLA_FFI_Error_Destroy_Args destroy{XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
    api->XLA_FFI_Error_Destroy(&destroy);
    throw Error("XLA gave the custom call no stream");
  }
  return static_cast<cudaStream_t>(args.stream);
}

// XLA's device ordinal is its own numbering, so CUDA is asked instead.
gpu::Gpu& gpu_of(cudaStream_t stream) {
  int ordinal = 0;
  gpu::require_cuda(cudaStreamGetDevice(stream, &ordinal), "find a stream's GPU");
  return gpu::Gpu::at(ordinal);
}

}  // namespace

std::unique_ptr<Instance> instantiate(Attributes attributes) {
  return std::make_unique<CudaInstance>(std::move(attributes));
}

XLA_FFI_Error* execute(const Target& target, const Frame& frame) {
  auto& instance = static_cast<CudaInstance&>(frame.instance());
  const Placement& placement = instance.attributes.placement;
  cudaStream_t stream = stream_of(frame);
  gpu::Gpu& device = gpu_of(stream);
  gpu::Call call = instance.call_on(device);

  size_t results = frame.results();  // less the workspace, once that is known
  const auto work = [&](gpu::Queue& queue, const gpu::Call& placed) {
    const Request request = decode(target, frame, instance.attributes.params, placed.ranks);
    results -= std::min(results, gpu::workspace_count(request));
    std::vector<Array> workspace;
    for (size_t i = results; i < frame.results(); ++i) workspace.push_back(frame.result(i));
    gpu::plan(queue, placed, request, workspace);
  };
  const auto poison = [&](gpu::Queue& queue, const gpu::Call&) {
    for (size_t i = 0; i < results; ++i) gpu::poison(queue, frame.result(i));
  };

  if (frame.raw()->stage != XLA_FFI_ExecutionStage_EXECUTE) {
    try {
      device.rehearse(call, std::ref(work));
    } catch (const Error&) {
      return nullptr;  // it comes up again when the call executes, and then the peers hear of it
    }
    return nullptr;
  }
  call.position = frame.position();
  call.launch = mix(mix_all(0, placement.devices), frame.run_id()) | 1;
  call.identity =
      mix_all(mix(instance.attributes.marks.call, frame.hash_shapes()), std::span(call.seats));
  call.timeout = static_cast<int64_t>(std::min(gpu::options.timeout.load(), kLongestTimeout) * 1e9);
  device.run(stream, call, std::ref(work), std::ref(poison));
  return nullptr;
}

}  // namespace jaxcoll
