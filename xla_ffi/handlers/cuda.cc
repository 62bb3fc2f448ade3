// The CUDA back end: queues an op's kernels on XLA's stream, and begins and ends each launch.
#include <algorithm>
#include <map>
#include <mutex>

#include "cuda/launch.h"
#include "cuda/memory.h"
#include "cuda/siblings.h"
#include "cuda/streams.h"
#include "handlers/entry.h"
#include "protocol/hash.h"

namespace jaxcoll {
namespace {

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
  gpu::FirstRun first_run;

 private:
  std::mutex mutex_;
  std::map<int, gpu::Call> calls_;
};

CudaInstance& instance_of(const Frame& frame) {
  return static_cast<CudaInstance&>(frame.instance());
}

// XLA destroys this when an execution is over, however that ends.
struct Execution : Instance {
  std::optional<gpu::Launch> launch;
};

// XLA numbers its devices in its own way. CUDA knows a stream's GPU, but refuses to say during a
// capture, so the answer is kept from the start of the launch.
std::mutex known_mutex;
std::map<int, gpu::Gpu*> known;

gpu::Gpu& gpu_of(const Frame& frame) {
  const int ordinal = frame.device_ordinal();
  const std::scoped_lock lock(known_mutex);
  const auto found = known.find(ordinal);
  if (found == known.end()) throw Error(gpu::kNotSetUp);
  return *found->second;
}

cudaStream_t stream_of(const Frame& frame) { return static_cast<cudaStream_t>(frame.stream()); }

// XLA initializes this call before any other, and so before it captures a graph.
void initialize_launch(const Frame& frame) {
  int ordinal = 0;
  gpu::require_cuda(cudaStreamGetDevice(stream_of(frame), &ordinal), "find a stream's GPU");
  gpu::Gpu& device = gpu::Gpu::at(ordinal);
  if (frame.integer("has_gemms") != 0) device.start_cublas();
  frame.set_instance(std::make_unique<Execution>(), XLA_FFI_ExecutionStage_INITIALIZE);
  const int xla_ordinal = frame.device_ordinal();
  const std::scoped_lock lock(known_mutex);
  known[xla_ordinal] = &device;
}

void begin_launch(const Frame& frame) {
  if (frame.raw()->stage == XLA_FFI_ExecutionStage_INITIALIZE) return initialize_launch(frame);
  CudaInstance& instance = instance_of(frame);
  const Attributes& attributes = instance.attributes;
  const gpu::Program program{mix_all(attributes.marks.signature, attributes.placement.devices),
                             frame.integer("is_alone") != 0, frame.integer("has_messages") != 0};
  gpu::Gpu& device = gpu_of(frame);
  static_cast<Execution&>(frame.instance(XLA_FFI_ExecutionStage_INITIALIZE))
      .launch.emplace(device, stream_of(frame), instance.call_on(device), program, frame.run_id());
}

void end_launch(const Frame& frame) { gpu_of(frame).launch().end(); }

void poll_launch(const Frame& frame) {
  gpu_of(frame).launch().poll(frame.integer("has_xla_collectives") != 0);
}

template <void (*kAction)(const Frame&)>
XLA_FFI_Error* handle_added(XLA_FFI_CallFrame* raw) {
  return handle(Frame(raw), instantiate, [](const Frame& frame) -> XLA_FFI_Error* {
    kAction(frame);
    return nullptr;
  });
}

gpu::GemmOptions gemm_options(const Frame& frame) {
  const std::string_view scales = frame.text("gemm_scales");
  const std::string_view result = frame.text("gemm_result");
  return {scales == "tensor"   ? gpu::Scaling::kTensor
          : scales == "outer"  ? gpu::Scaling::kOuter
          : scales == "blocks" ? gpu::Scaling::kVector128
                               : gpu::Scaling::kAfter,
          frame.integer("is_pipelined", 1) != 0, result == "final",
          result == "bfloat16" ? DType::kBF16 : DType::kF32};
}

// XLA may fuse slices into a call, and then give it the same memory to read and to write. Lowering
// prevents that, but not in programs that an earlier version has stored.
void require_apart(const Frame& frame, const Request& request) {
  const auto* rows = std::get_if<MoveRows>(&request);
  const size_t arguments = frame.arguments() - (rows != nullptr && rows->keep ? 1 : 0);
  for (size_t r = 0; r < frame.results(); ++r) {
    const Array out = frame.result(r);
    for (size_t a = 0; a < arguments; ++a) {
      const Array in = frame.argument(a);
      if (std::max(in.data, out.data) < std::min(in.data + in.bytes(), out.data + out.bytes())) {
        throw Error("XLA has put an operand and a result in the same memory. If the program was ",
                    "stored, export it again");
      }
    }
  }
}

// Those of the group's GPUs that other threads of this process drive, and this one.
gpu::Mask siblings_in_group(const gpu::Call& call) {
  gpu::Mask seats = 0;
  for (int rank = 0; rank < call.ranks; ++rank) seats |= gpu::bit(call.seats[rank]);
  return seats & call.own_seats;
}

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  gpu::require_cuda(cudaStreamIsCapturing(stream, &status), "ask about a capture");
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace

const XLA_FFI_Handler_Traits kOpTraits = XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE;

std::unique_ptr<Instance> instantiate(Attributes attributes) {
  return std::make_unique<CudaInstance>(std::move(attributes));
}

Handlers pass_handlers() {
  return {{"jaxcoll_begin", handle_added<begin_launch>},
          {"jaxcoll_end", handle_added<end_launch>},
          {"jaxcoll_poll", handle_added<poll_launch>}};
}

XLA_FFI_Error* execute(const Target& target, const Frame& frame) {
  CudaInstance& instance = instance_of(frame);
  const Attributes& attributes = instance.attributes;
  if (attributes.marks.signature == 0) {
    throw Error("this executable was compiled without jaxcoll's compiler pass. Compile it again, ",
                "after jaxcoll.initialize()");
  }
  gpu::Gpu& device = gpu_of(frame);
  gpu::make_current(device.ordinal());
  cudaStream_t stream = stream_of(frame);
  gpu::Call call = instance.call_on(device);
  call.position = frame.position();
  call.identity = mix_all(mix(attributes.marks.call, frame.hash_shapes()), std::span(call.seats));

  const gpu::Mask siblings = siblings_in_group(call);
  bool keeps_step = false;
  const auto meet = [&] {
    if (keeps_step) instance.first_run.meet(call.seat(), siblings);
  };
  gpu::Streams queue(device, stream, call, std::ref(meet));
  // An error goes through the GPU. Returning it would skip this device's part in XLA's collectives.
  try {
    const Request request = decode(target, frame, attributes.params, call.ranks);
    const size_t results =
        frame.results() - std::min(frame.results(), gpu::workspace_count(request));
    for (size_t i = 0; i < std::min(results, std::size(call.results)); ++i) {
      call.results[i] = {frame.result(i).data, frame.result(i).bytes()};
    }
    std::vector<Array> workspace;
    for (size_t i = results; i < frame.results(); ++i) workspace.push_back(frame.result(i));
    require_apart(frame, request);
    keeps_step = gpu::is_collective(request) && !instance.first_run.is_over(call.seat()) &&
                 !is_capturing(stream);
    meet();
    gpu::plan(queue, call, request, workspace, gemm_options(frame));
    // A kernel spoils only two results, and a pytree may have more.
    for (size_t i = std::size(call.results); i < results; ++i) {
      call.results[0] = {frame.result(i).data, frame.result(i).bytes()};
      queue.launch(gpu::Idle{}, 1);
    }
  } catch (const Error& error) {
    queue.raise(error.what());
  }
  if (keeps_step) instance.first_run.end(call.seat(), siblings);
  return nullptr;
}

}  // namespace jaxcoll
