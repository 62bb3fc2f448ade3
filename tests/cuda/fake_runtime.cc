// A CUDA runtime on the host, under the real extension module: memory and kernels. A kernel's lanes
// are threads, and IPC is a memfd.
#include <cxxabi.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <mutex>
#include <string>

#include "cuda/kernels.h"
#include "fake_streams.h"
#include "threads.h"

namespace {

struct Mapping {
  pid_t owner;
  int fd;
  size_t bytes;
};

std::mutex mutex;
std::map<void*, Mapping> mappings;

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

std::string name_of(const jaxcoll::gpu::Step& step) {
  const char* mangled = std::visit([](const auto& kind) { return typeid(kind).name(); }, step);
  const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr), std::free);
  return std::strrchr(name.get(), ':') + 1;
}

}  // namespace

namespace jaxcoll::gpu {

cudaError_t load_kernels() { return cudaSuccess; }

cudaError_t launch_kernel(cudaStream_t stream, const Call& call, const Step& step, int blocks) {
  if (blocks < 1) return cudaErrorInvalidConfiguration;
  return fake::enqueue(stream, name_of(step) + ":" + std::to_string(blocks),
                       [=] { test::run_on_threads(call, step, blocks); });
}

}  // namespace jaxcoll::gpu

extern "C" {

[[gnu::visibility("default")]] size_t fake_mapping_count() {
  const std::scoped_lock lock(mutex);
  return mappings.size();
}

const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorMemoryAllocation ? "out of memory" : "refused by the stand-in";
}

cudaError_t cudaSetDevice(int ordinal) {
  fake::current_device = ordinal;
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
  return fake::enqueue(stream, "", [=] { std::memset(to, value, bytes); });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  return fake::enqueue(stream, "", [=] { std::memcpy(to, from, bytes); });
}

cudaError_t cudaDeviceEnablePeerAccess(int owner, unsigned) {
  if (fake::knobs.peer_access == 0) return cudaErrorPeerAccessUnsupported;
  return owner == fake::current_device ? cudaErrorInvalidDevice : cudaSuccess;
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
  *value = fake::knobs.atomics;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = 132;
  return attribute == cudaDevAttrMultiProcessorCount ? cudaSuccess : cudaErrorInvalidValue;
}

}  // extern "C"
