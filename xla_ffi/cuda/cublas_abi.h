// The part of cuBLASLt's binary interface that we call, so that building needs no 400 MB package.
// tests/cuda/fake_cublas.cc checks it against NVIDIA's header.
#pragma once

#include <cuda_runtime_api.h>
#include <library_types.h>

#include <cstdint>

namespace jaxcoll::gpu::lt {

inline constexpr int kCompute32F = 68;
inline constexpr int kTransposeA = 3;  // attributes of the operation
inline constexpr int kMultiprocessors = 15;
inline constexpr int kScalePointers[] = {17, 18};  // of A and B
inline constexpr int kScaleModes[] = {31, 32};
inline constexpr int32_t kTransposed = 1;  // and their values
inline constexpr int32_t kScalar = 0;
inline constexpr int32_t kOuterVector = 3;
inline constexpr int32_t kVector128 = 4;
inline constexpr int32_t kBlock128 = 5;
inline constexpr int kMaxWorkspaceBytes = 1;  // attributes of the preference
inline constexpr int kAlignments[] = {5, 6, 7, 8};

struct Choice {
  uint64_t algorithm[8];
  size_t workspace_bytes;
  int state;
  float waves;
  int reserved[4];
};

// Handles are opaque pointers, and enumerations are ints. A status of 0 is success.
using Create = int(void** handle);
using Destroy = int(void* handle);
using SetAttribute = int(void* handle, int attribute, const void* value, size_t bytes);
using CreateOperation = int(void** handle, int compute_type, cudaDataType_t scale_type);
using CreateLayout = int(void** handle, cudaDataType_t type, uint64_t rows, uint64_t columns,
                         int64_t leading);
using Choose = int(void* context, void* operation, void* a, void* b, void* c, void* d,
                   void* preference, int wanted, Choice* choices, int* found);
using Multiply = int(void* context, void* operation, const void* alpha, const void* a,
                     void* a_layout, const void* b, void* b_layout, const void* beta, const void* c,
                     void* c_layout, void* d, void* d_layout, const void* algorithm,
                     void* workspace, size_t workspace_bytes, cudaStream_t stream);
using StatusName = const char*(int status);

}  // namespace jaxcoll::gpu::lt
