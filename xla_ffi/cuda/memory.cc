#include "cuda/memory.h"

#include <charconv>

#include "cuda/state.h"
#include "protocol/error.h"

namespace jaxcoll::gpu {
namespace {

// CUDA carves smaller allocations out of shared pages, and an IPC handle exposes the whole page.
constexpr size_t kPageBytes = size_t{2} << 20;

// The legacy default stream would wait for other streams' kernels, which may wait for us.
template <typename Action>
cudaError_t on_own_stream(const Action& action) {
  cudaStream_t stream = nullptr;
  cudaError_t status = cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  if (status != cudaSuccess) return status;
  status = action(stream);
  if (status == cudaSuccess) status = cudaStreamSynchronize(stream);
  cudaStreamDestroy(stream);
  return status;
}

}  // namespace

void require_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  throw Error("CUDA failed to ", action, ": ", cudaGetErrorString(status),
              status == cudaErrorMemoryAllocation
                  ? ". XLA takes most of each GPU; lower XLA_PYTHON_CLIENT_MEM_FRACTION"
                  : "");
}

void make_current(int ordinal) { require_cuda(cudaSetDevice(ordinal), "select a GPU"); }

uintptr_t allocate(int ordinal, size_t bytes) {
  make_current(ordinal);
  void* data = nullptr;
  require_cuda(cudaMalloc(&data, round_up(bytes, kPageBytes)), "allocate memory");
  const cudaError_t status =
      on_own_stream([&](cudaStream_t stream) { return cudaMemsetAsync(data, 0, bytes, stream); });
  if (status != cudaSuccess) cudaFree(data);
  require_cuda(status, "zero memory");
  return reinterpret_cast<uintptr_t>(data);
}

void deallocate(int ordinal, uintptr_t address) {
  make_current(ordinal);
  require_cuda(cudaFree(pointer<void>(address)), "free memory");
}

void reach(int ordinal, int owner) {
  if (ordinal == owner) return;
  make_current(ordinal);
  const cudaError_t status = cudaDeviceEnablePeerAccess(owner, 0);
  if (status != cudaErrorPeerAccessAlreadyEnabled) require_cuda(status, "reach another GPU");
}

std::string export_memory(int ordinal, uintptr_t address) {
  make_current(ordinal);
  cudaIpcMemHandle_t handle{};
  require_cuda(cudaIpcGetMemHandle(&handle, pointer<void>(address)), "share memory");
  std::string text;
  for (const char letter : handle.reserved) {
    for (const int shift : {4, 0}) text += "0123456789abcdef"[letter >> shift & 15];
  }
  return text;
}

uintptr_t import_memory(int ordinal, const std::string& handle) {
  cudaIpcMemHandle_t raw{};
  if (handle.size() != 2 * sizeof(raw.reserved)) throw Error("an IPC handle is malformed");
  for (size_t i = 0; i < sizeof(raw.reserved); ++i) {
    uint8_t value = 0;
    std::from_chars(handle.data() + 2 * i, handle.data() + 2 * i + 2, value, 16);
    raw.reserved[i] = static_cast<char>(value);
  }
  make_current(ordinal);
  void* data = nullptr;
  require_cuda(cudaIpcOpenMemHandle(&data, raw, cudaIpcMemLazyEnablePeerAccess),
               "map another process's memory");
  return reinterpret_cast<uintptr_t>(data);
}

void end_import(int ordinal, uintptr_t address) {
  make_current(ordinal);
  require_cuda(cudaIpcCloseMemHandle(pointer<void>(address)), "unmap another process's memory");
}

std::string bus_id(int ordinal) {
  char text[32] = {};
  require_cuda(cudaDeviceGetPCIBusId(text, sizeof(text), ordinal), "name a GPU");
  return text;
}

bool has_atomics(int ordinal, const std::string& other_bus_id) {
  int other = 0;
  if (cudaDeviceGetByPCIBusId(&other, other_bus_id.c_str()) != cudaSuccess) return false;
  int supported = 0;
  return other == ordinal ||
         (cudaDeviceGetP2PAttribute(&supported, cudaDevP2PAttrNativeAtomicSupported, ordinal,
                                    other) == cudaSuccess &&
          supported != 0);
}

void copy_now(void* to, const void* from, size_t bytes) {
  require_cuda(on_own_stream([&](cudaStream_t stream) {
                 return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
               }),
               "copy");
}

}  // namespace jaxcoll::gpu
