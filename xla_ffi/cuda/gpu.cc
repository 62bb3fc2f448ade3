#include "cuda/gpu.h"

#include <algorithm>
#include <cstring>

#include "cuda/failure.h"
#include "cuda/kernels.h"
#include "cuda/memory.h"

namespace jaxcoll::gpu {
namespace {

std::mutex registry_mutex;
std::map<int, Gpu*> registry;  // never deleted: CUDA may be gone by the time destructors run

// A queue that launches nothing, and only prepares the GEMMs.
class Rehearsal : public Queue {
 public:
  explicit Rehearsal(std::function<void(const GemmShape&)> prepare)
      : prepare_(std::move(prepare)) {}

  void launch(const Step&, int) override {}
  void multiply(const Product& product) override { prepare_(product.shape); }
  void launch_aside(const Step&, int) override {}
  void join() override {}

 private:
  std::function<void(const GemmShape&)> prepare_;
};

}  // namespace

class Gpu::Streams : public Queue {
 public:
  Streams(Gpu& gpu, cudaStream_t stream, const Call& call)
      : gpu_(gpu), stream_(stream), call_(call) {}

  void launch(const Step& step, int blocks) override {
    require_cuda(launch_kernel(stream_, call_, step, blocks), "start a kernel");
  }

  void multiply(const Product& product) override {
    const std::scoped_lock lock(gpu_.gemms_);
    gpu_.cublas().multiply(product, stream_);
  }

  void launch_aside(const Step& step, int blocks) override {
    order(stream_, gpu_.aside_);
    has_forked_ = true;
    require_cuda(launch_kernel(gpu_.aside_, call_, step, blocks), "start a kernel");
  }

  void join() override {
    if (has_forked_) order(gpu_.aside_, stream_);
    has_forked_ = false;
  }

 private:
  // CUDA ties a wait to the event's latest record, so one event can be used again and again.
  void order(cudaStream_t first, cudaStream_t second) const {
    require_cuda(cudaEventRecord(gpu_.handover_, first), "record an event");
    require_cuda(cudaStreamWaitEvent(second, gpu_.handover_, 0), "order two streams");
  }

  Gpu& gpu_;
  cudaStream_t stream_;
  const Call& call_;
  bool has_forked_ = false;
};

Gpu::Gpu(int ordinal, int id, int seat, int seats) : ordinal_(ordinal), id_(id), seat_(seat) {
  if (seat < 0 || seat >= seats || seats > kMaxDevices) {
    throw Error("a host with ", seats, " GPUs is over the limit of ", kMaxDevices);
  }
  make_current(ordinal);
  require_cuda(load_kernels(), "load the kernels");
  heap_ = pointer<Heap>(allocate(ordinal, heap_bytes(seats, kTileBytes)));
  void* report = nullptr;  // with unified addressing, the GPU uses the same address
  require_cuda(cudaHostAlloc(&report, sizeof(Failure), cudaHostAllocMapped), "pin memory");
  report_ = new (report) Failure{};

  // With the higher priority, a chunk leaves as soon as a multiprocessor is free.
  int least = 0;
  int greatest = 0;
  require_cuda(cudaDeviceGetStreamPriorityRange(&least, &greatest), "list priorities");
  require_cuda(cudaStreamCreateWithPriority(&aside_, cudaStreamNonBlocking, greatest),
               "create a stream");
  for (cudaEvent_t* event : {&handover_, &done_}) {
    require_cuda(cudaEventCreateWithFlags(event, cudaEventDisableTiming), "create an event");
  }
}

Gpu& Gpu::open(int ordinal, int id, int seat, int seats) {
  const std::scoped_lock lock(registry_mutex);
  if (!registry.contains(ordinal)) registry.emplace(ordinal, new Gpu(ordinal, id, seat, seats));
  return *registry.at(ordinal);
}

Gpu& Gpu::at(int ordinal) {
  const std::scoped_lock lock(registry_mutex);
  const auto found = registry.find(ordinal);
  if (found == registry.end()) {
    throw Error("GPU ", ordinal, " is not set up. That happens when a program is lowered for it");
  }
  return *found->second;
}

void Gpu::connect(int id, int seat, uintptr_t address, bool has_atomics) {
  if (seat < 0 || seat >= kMaxDevices) throw Error("seat ", seat, " is out of range");
  const std::scoped_lock lock(tables_);
  peers_[id] = {seat, pointer<Heap>(address), has_atomics};
}

void Gpu::start_cublas() {
  make_current(ordinal_);
  const std::scoped_lock lock(gemms_);
  cublas();
}

Cublas& Gpu::cublas() { return cublas_ ? *cublas_ : cublas_.emplace(); }

void Gpu::add_buffer(int32_t id, size_t bytes, const std::map<int, uintptr_t>& windows) {
  BufferEntry entry{{}, bytes, {}};
  for (const auto& [seat, address] : windows) {
    if (seat < 0 || seat >= kMaxDevices) throw Error("seat ", seat, " is out of range");
    entry.windows[seat] = pointer<Window>(address);
  }
  make_current(ordinal_);
  const std::scoped_lock lock(tables_);
  for (int attempt = 0; attempt < kMaxBuffers && id > 0; ++attempt) {
    const int at = entry_for(id, attempt);
    if (buffers_[at].id != 0) continue;
    const auto word = static_cast<uint64_t>(id);
    copy_now(&heap_->buffers[at], &entry, sizeof(entry));
    copy_now(&heap_->buffer_ids[at], &word, sizeof(word));
    buffers_[at] = {id, pointer<std::byte>(windows.at(seat_) + sizeof(Window)), bytes};
    return;
  }
  throw Error("a GPU holds at most ", kMaxBuffers, " symmetric buffers. Free some");
}

void Gpu::remove_buffer(int32_t id) {
  make_current(ordinal_);
  // No op can be queued meanwhile, so none finds the entry half removed.
  const std::scoped_lock running(running_);
  require_cuda(cudaEventSynchronize(done_), "wait for the ops");
  const std::scoped_lock lock(tables_);
  const auto buffer = std::ranges::find(buffers_, id, &Buffer::id);
  if (buffer == buffers_.end()) return;
  const uint64_t none = 0;
  copy_now(&heap_->buffer_ids[buffer - buffers_.begin()], &none, sizeof(none));
  *buffer = {};
}

void Gpu::read_buffer(int32_t id, std::byte* to, size_t bytes) {
  if (const auto failure = drain()) throw Error("an earlier call failed: ", *failure);
  const std::scoped_lock lock(tables_);
  const auto buffer = std::ranges::find(buffers_, id, &Buffer::id);
  if (id <= 0 || buffer == buffers_.end()) {
    throw Error("the buffer has been freed, or was not created on this device");
  }
  if (bytes != buffer->bytes) throw Error("the buffer has ", buffer->bytes, " bytes, not ", bytes);
  if (bytes > 0) copy_now(to, buffer->data, bytes);
}

std::optional<std::string> Gpu::drain() {
  make_current(ordinal_);
  const std::scoped_lock lock(running_);
  require_cuda(cudaEventSynchronize(done_), "wait for the ops");
  return read_report(*report_);
}

Call Gpu::place(const Placement& placement) {
  Call call;
  call.expected_position = placement.locate(id_, -1);
  call.rank = placement.rank_of[call.expected_position];
  call.report = report_;
  set_text(call, placement.name, placement.detail);

  const std::scoped_lock lock(tables_);
  for (const int32_t id : placement.devices) {
    const auto peer = peers_.find(id);
    if (peer == peers_.end()) continue;  // on another host
    call.heaps[peer->second.seat] = peer->second.heap;
    if (peer->second.has_atomics) call.atomic_seats |= bit(peer->second.seat);
  }
  call.ranks = 0;
  for (const int32_t id : placement.members(call.expected_position)) {
    if (!peers_.contains(id) || call.ranks == kMaxDevices) {
      throw Error("device ", id,
                  " is not connected. That happens when a program is lowered for it");
    }
    call.seats[call.ranks++] = static_cast<uint8_t>(peers_.at(id).seat);
  }
  return call;
}

void Gpu::rehearse(const Call& call, const Work& work) {
  make_current(ordinal_);
  Rehearsal queue([this](const GemmShape& shape) {
    const std::scoped_lock lock(gemms_);
    cublas().prepare(shape);
  });
  work(queue, call);
}

void Gpu::run(cudaStream_t stream, const Call& call, const Work& work, const Work& after) {
  make_current(ordinal_);
  const std::scoped_lock lock(running_);
  if (stream != last_stream_)
    require_cuda(cudaStreamWaitEvent(stream, done_, 0), "order two streams");
  last_stream_ = stream;

  // The kernels of a failed launch do nothing and report nothing, so the error must come from here.
  if (call.launch == failed_launch_) throw Error("this launch has failed already");
  // A deferred failure is never cleared. Each rank that raised it would fail its peers' next
  // launch.
  const std::optional<std::string> earlier = read_report(*report_);
  bool waits = !options.defers_errors;
  Streams queue(*this, stream, call);
  try {
    if (earlier) throw Error("an earlier call failed, so this GPU takes no more: ", *earlier);
    work(queue, call);
    if (!waits) after(queue, call);
  } catch (const Error& error) {
    // Only a kernel can write to the peers' memory, so one is launched to tell them.
    Call failing = call;
    const std::string text(reinterpret_cast<const char*>(call.text));
    set_text(failing, text.substr(0, text.find('\n')), error.what());
    queue.join();
    if (launch_kernel(stream, failing, Raise{}, 1) != cudaSuccess || earlier) throw;
    waits = true;
  }
  require_cuda(cudaEventRecord(done_, stream), "record an event");
  if (!waits) return;
  require_cuda(cudaEventSynchronize(done_), "run the kernels");
  if (const auto failure = read_report(*report_)) {
    if (!options.defers_errors) clear_report(*report_);
    failed_launch_ = call.launch;
    throw Error(*failure);
  }
}

}  // namespace jaxcoll::gpu
