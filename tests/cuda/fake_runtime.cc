// A CUDA runtime on the host, under the real extension module. With it, XLA's CPU client runs the
// CUDA handlers. Kernels run on threads before their launch returns, and IPC is a memfd.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <map>
#include <mutex>
#include <string>

#include "cuda/kernels.h"
#include "threads.h"
#include "xla/ffi/api/c_api.h"

namespace {

struct Mapping {
  pid_t owner;
  int fd;
  size_t bytes;
};

std::mutex mutex;
std::map<void*, Mapping> mappings;
thread_local int current = -1;

// A stream is its GPU's ordinal, plus one so as not to be null.
cudaStream_t stream_on(intptr_t ordinal) { return reinterpret_cast<cudaStream_t>(ordinal + 1); }

// Like CUDA, refuses a stream or an event of a GPU that is not the current one.
cudaError_t if_current(const void* handle) {
  return handle == stream_on(current) ? cudaSuccess : cudaErrorInvalidResourceHandle;
}

cudaError_t map(void** address, const Mapping& mapping) {
  *address = mmap(nullptr, mapping.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, mapping.fd, 0);
  if (*address == MAP_FAILED) return cudaErrorMemoryAllocation;
  const std::scoped_lock lock(mutex);
  mappings[*address] = mapping;
  return cudaSuccess;
}

cudaError_t unmap(void* address, bool is_own) {
  const std::scoped_lock lock(mutex);
  const auto found = mappings.find(address);
  if (found == mappings.end() || (found->second.owner == getpid()) != is_own) {
    return cudaErrorInvalidValue;
  }
  munmap(address, found->second.bytes);
  close(found->second.fd);
  mappings.erase(found);
  return cudaSuccess;
}

std::array<XLA_FFI_Handler*, 32> wrapped;
thread_local const XLA_FFI_Api* real_api;

XLA_FFI_Error* get_stream(XLA_FFI_Stream_Get_Args* args) {
  XLA_FFI_DeviceOrdinal_Get_Args device{XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, nullptr,
                                        args->ctx, 0};
  XLA_FFI_Error* error = real_api->XLA_FFI_DeviceOrdinal_Get(&device);
  args->stream = stream_on(device.device_ordinal);
  return error;
}

// Adds what XLA does on GPUs only: a stream, and the initialize stage.
XLA_FFI_Error* as_on_gpu(XLA_FFI_Handler* handler, XLA_FFI_CallFrame* frame) {
  if (frame->stage != XLA_FFI_ExecutionStage_EXECUTE) return handler(frame);
  real_api = frame->api;
  XLA_FFI_Api api = *real_api;
  api.XLA_FFI_Stream_Get = get_stream;
  XLA_FFI_CallFrame changed = *frame;
  changed.api = &api;
  changed.stage = XLA_FFI_ExecutionStage_INITIALIZE;
  if (XLA_FFI_Error* error = handler(&changed)) return error;
  changed.stage = XLA_FFI_ExecutionStage_EXECUTE;
  return handler(&changed);
}

template <size_t... kIndex>
std::array<XLA_FFI_Handler*, sizeof...(kIndex)> wrappers(std::index_sequence<kIndex...>) {
  return {+[](XLA_FFI_CallFrame* frame) { return as_on_gpu(wrapped[kIndex], frame); }...};
}

}  // namespace

namespace jaxcoll::gpu {

cudaError_t load_kernels() { return cudaSuccess; }

cudaError_t launch_kernel(cudaStream_t stream, const Call& call, const Step& step, int blocks) {
  if (blocks < 1) return cudaErrorInvalidConfiguration;
  if (if_current(stream) == cudaSuccess) test::run_on_threads(call, step, blocks);
  return if_current(stream);
}

}  // namespace jaxcoll::gpu

extern "C" {

[[gnu::visibility("default")]] XLA_FFI_Handler* fake_wrap(size_t index, XLA_FFI_Handler* handler) {
  wrapped.at(index) = handler;
  return wrappers(std::make_index_sequence<wrapped.size()>()).at(index);
}

[[gnu::visibility("default")]] size_t fake_mapping_count() {
  const std::scoped_lock lock(mutex);
  return mappings.size();
}

const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorMemoryAllocation ? "out of memory" : "refused by the stand-in";
}

cudaError_t cudaSetDevice(int ordinal) {
  current = ordinal;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  constexpr size_t kMemory = size_t{1} << 30;
  if (bytes > kMemory) return cudaErrorMemoryAllocation;
  const int fd = memfd_create("gpu", MFD_CLOEXEC);
  if (ftruncate(fd, static_cast<off_t>(bytes)) != 0) return cudaErrorMemoryAllocation;
  const cudaError_t status = map(address, {getpid(), fd, bytes});
  if (status == cudaSuccess) std::memset(*address, 0x5a, bytes);  // CUDA does not zero it either
  return status;
}

cudaError_t cudaFree(void* address) { return unmap(address, true); }

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  return cudaMalloc(address, bytes);
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* address) {
  const std::scoped_lock lock(mutex);
  if (!mappings.contains(address)) return cudaErrorInvalidValue;
  std::memcpy(handle->reserved, &mappings[address], sizeof(Mapping));
  return cudaSuccess;
}

cudaError_t cudaIpcOpenMemHandle(void** address, cudaIpcMemHandle_t handle, unsigned) {
  Mapping mapping{};
  std::memcpy(&mapping, handle.reserved, sizeof(mapping));
  if (mapping.owner == getpid()) return cudaErrorDeviceUninitialized;  // as CUDA does
  const std::string path =
      "/proc/" + std::to_string(mapping.owner) + "/fd/" + std::to_string(mapping.fd);
  mapping.fd = open(path.c_str(), O_RDWR | O_CLOEXEC);
  return map(address, mapping);
}

cudaError_t cudaIpcCloseMemHandle(void* address) { return unmap(address, false); }

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  std::memset(to, value, bytes);
  return if_current(stream);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  std::memcpy(to, from, bytes);
  return if_current(stream);
}

cudaError_t cudaDeviceEnablePeerAccess(int owner, unsigned) {
  return owner == current ? cudaErrorInvalidDevice : cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int ordinal) {
  text[std::to_string(ordinal).copy(text, size - 1)] = '\0';
  return cudaSuccess;
}

cudaError_t cudaDeviceGetByPCIBusId(int* ordinal, const char* text) {
  *ordinal = std::stoi(text);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetP2PAttribute(int* value, cudaDeviceP2PAttr, int, int) {
  *value = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = *greatest = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  *stream = stream_on(current);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamGetDevice(cudaStream_t stream, int* ordinal) {
  *ordinal = static_cast<int>(reinterpret_cast<intptr_t>(stream) - 1);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = reinterpret_cast<cudaEvent_t>(stream_on(current));
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) { return if_current(stream); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return if_current(stream); }
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t, unsigned) {
  return if_current(stream);
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) { return if_current(event); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return if_current(event); }

}  // extern "C"
