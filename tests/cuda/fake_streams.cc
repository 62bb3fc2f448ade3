#include "fake_streams.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <utility>
#include <vector>

namespace fake {

struct Node {
  std::vector<Graph> inputs;
  std::function<void()> work;  // or empty
  bool is_side = false;
  std::atomic<bool> is_done{false};
};

struct Capture {
  std::vector<cudaStream_t> streams;
  bool is_valid = true;
};

}  // namespace fake

struct CUstream_st {
  int device;
  bool is_side;
  fake::Graph tail = std::make_shared<fake::Node>();
  std::shared_ptr<fake::Capture> capture = nullptr;
  fake::Graph tail_before_capture = nullptr;
};

struct CUevent_st {
  int device;
  fake::Graph node = std::make_shared<fake::Node>();
  std::shared_ptr<fake::Capture> capture = nullptr;
  const fake::Node* started = nullptr;
};

namespace fake {
namespace {

std::recursive_mutex mutex;  // never held while work runs
std::string journal;
std::vector<cudaStream_t> side_streams;

void append(cudaStream_t stream, std::function<void()> work, Graph other = nullptr) {
  auto node = std::make_shared<Node>();
  node->inputs = {stream->tail};
  if (other != nullptr) node->inputs.push_back(std::move(other));
  node->work = std::move(work);
  node->is_side = stream->is_side;
  stream->tail = node;
}

void add_pending(const Graph& node, std::set<Graph>& found) {
  if (node->is_done || !found.insert(node).second) return;
  for (const Graph& input : node->inputs) add_pending(input, found);
}

Graph next_for(const Graph& goal) {
  const std::scoped_lock lock(mutex);
  std::set<Graph> pending;
  add_pending(goal, pending);
  Graph next;
  for (const Graph& node : pending) {
    if (!std::ranges::all_of(node->inputs, [](const Graph& in) { return in->is_done.load(); }))
      continue;
    if (next == nullptr || node->is_side == (knobs.side_first != 0)) next = node;
  }
  return next;
}

// `lane` keeps two threads from running the same work.
void run_until(const Graph& goal, std::mutex& lane) {
  const std::scoped_lock running(lane);
  while (const Graph node = next_for(goal)) {
    if (node->work) node->work();
    const std::scoped_lock lock(mutex);
    node->inputs.clear();
    node->is_done = true;
  }
}

std::mutex lanes[64];

Graph copy_of(const Graph& node, const Graph& start, std::map<Graph, Graph>& copies) {
  if (copies.contains(node)) return copies[node];
  auto copy = std::make_shared<Node>();
  copy->work = node->work;
  copy->is_side = node->is_side;
  copy->inputs = {start};
  for (const Graph& input : node->inputs) copy->inputs.push_back(copy_of(input, start, copies));
  return copies[node] = copy;
}

void join_capture(cudaStream_t stream, std::shared_ptr<Capture> capture) {
  capture->streams.push_back(stream);
  stream->capture = std::move(capture);
  stream->tail_before_capture = std::exchange(stream->tail, std::make_shared<Node>());
}

// Like CUDA, ends a capture's life at any call that would have to look at the GPU.
template <typename Handle>
bool spoils_capture(Handle handle) {
  const std::scoped_lock lock(mutex);
  if (handle->capture != nullptr) handle->capture->is_valid = false;
  return handle->capture != nullptr;
}

cudaError_t create(cudaStream_t* stream, bool is_side) {
  const std::scoped_lock lock(mutex);
  *stream = new CUstream_st{current_device, is_side};
  if (is_side) side_streams.push_back(*stream);
  return cudaSuccess;
}

Graph latest(Graph& node) {
  const std::scoped_lock lock(mutex);
  return node;
}

}  // namespace

void log(const std::string& name) {
  const std::scoped_lock lock(mutex);
  if (current_device == 0 && !name.empty()) journal += name + ' ';
}

cudaError_t enqueue(cudaStream_t stream, const std::string& name, std::function<void()> work) {
  if (stream->device != current_device) return cudaErrorInvalidResourceHandle;
  const std::scoped_lock lock(mutex);
  log(name);
  append(stream, std::move(work));
  return cudaSuccess;
}

void begin_capture(cudaStream_t stream) {
  const std::scoped_lock lock(mutex);
  join_capture(stream, std::make_shared<Capture>());
}

Graph end_capture(cudaStream_t origin) {
  const std::scoped_lock lock(mutex);
  const std::shared_ptr<Capture> capture = origin->capture;
  const Graph graph = origin->tail;
  std::set<Graph> joined;
  add_pending(graph, joined);
  for (cudaStream_t stream : capture->streams) {
    capture->is_valid = capture->is_valid && joined.contains(stream->tail);
    stream->tail = stream->tail_before_capture;
    stream->capture = nullptr;
  }
  return capture->is_valid ? graph : nullptr;
}

void replay(const Graph& graph, cudaStream_t stream) {
  const std::scoped_lock lock(mutex);
  std::map<Graph, Graph> copies;
  log("replay");
  stream->tail = copy_of(graph, stream->tail, copies);
}

}  // namespace fake

using namespace fake;

extern "C" {

// What device 0 has queued since the last call.
[[gnu::visibility("default")]] const char* fake_take_log() {
  static std::string taken;
  const std::scoped_lock lock(mutex);
  taken = std::exchange(journal, "");
  return taken.c_str();
}

// After a dropped wait, some work may never have run.
[[gnu::visibility("default")]] void fake_forget_side_work() {
  const std::scoped_lock lock(mutex);
  for (cudaStream_t stream : side_streams) stream->tail = std::make_shared<Node>();
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -1;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return create(stream, false);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return create(stream, true);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamGetDevice(cudaStream_t stream, int* ordinal) {
  *ordinal = stream->device;
  return spoils_capture(stream) ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const std::scoped_lock lock(mutex);
  *status = stream->capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (spoils_capture(stream)) return cudaErrorStreamCaptureUnsupported;
  run_until(latest(stream->tail), lanes[stream->device]);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new CUevent_st{current_device};
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (event->device != stream->device) return cudaErrorInvalidResourceHandle;
  const std::scoped_lock lock(mutex);
  event->node = stream->tail;
  event->capture = stream->capture;
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  if (waits_in_this_call++ == knobs.dropped_wait) return cudaSuccess;
  const std::scoped_lock lock(mutex);
  if (event->capture != nullptr && stream->capture == nullptr) join_capture(stream, event->capture);
  if (event->capture != stream->capture) {
    spoils_capture(stream);
    return cudaErrorStreamCaptureIsolation;
  }
  append(stream, {}, event->node);
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  if (spoils_capture(event)) return cudaErrorCapturedEvent;
  fake::log("wait");
  run_until(latest(event->node), lanes[event->device]);
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (spoils_capture(event)) return cudaErrorCapturedEvent;
  const Graph node = latest(event->node);
  if (node->is_done) return cudaSuccess;
  if (std::exchange(event->started, node.get()) != node.get()) {
    std::thread(run_until, node, std::ref(lanes[event->device])).detach();
  }
  return cudaErrorNotReady;
}

}  // extern "C"
