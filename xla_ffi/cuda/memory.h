// GPU memory that other GPUs can reach: by peer access in this process, by CUDA IPC from others.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <string>

namespace jaxcoll::gpu {

// Throws unless `status` is success.
void require_cuda(cudaError_t status, const char* action);

// GPUs are named by their CUDA ordinal. These leave it current, as XLA does: going back to the
// default would create a context on a GPU that may belong to another process.
void make_current(int ordinal);

// Zeroed by the time this returns.
uintptr_t allocate(int ordinal, size_t bytes);
void deallocate(int ordinal, uintptr_t address);

// Within a process. Throws if there is no path between the two.
void reach(int ordinal, int owner);

// Between processes. Handles are hexadecimal text. Every import must end before the owner frees.
std::string export_memory(int ordinal, uintptr_t address);
uintptr_t import_memory(int ordinal, const std::string& handle);
void end_import(int ordinal, uintptr_t address);

// A bus id names one GPU in every process.
std::string bus_id(int ordinal);
// False too if this process cannot see the other GPU, and so cannot ask.
bool has_atomics(int ordinal, const std::string& other_bus_id);

// Finishes before it returns, and does not queue behind kernels.
void copy_now(void* to, const void* from, size_t bytes);

template <typename T>
T* pointer(uintptr_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr): Python holds them
}

}  // namespace jaxcoll::gpu
