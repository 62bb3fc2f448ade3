// A cuBLASLt on the host, written against NVIDIA's header. It multiplies column-major matrices, and
// refuses what the real one does not offer for fp8.
#pragma GCC visibility push(default)
#include <cublasLt.h>
#pragma GCC visibility pop

#include <cstddef>
#include <cstring>

#include "cuda/cublas_abi.h"
#include "cuda/device/numbers.h"

namespace {

namespace lt = jaxcoll::gpu::lt;
using Result = cublasLtMatmulHeuristicResult_t;
using jaxcoll::DType;

static_assert(lt::kCompute32F == CUBLAS_COMPUTE_32F);
static_assert(lt::kTransposeA == CUBLASLT_MATMUL_DESC_TRANSA && lt::kTransposed == CUBLAS_OP_T);
static_assert(lt::kMaxWorkspaceBytes == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);
static_assert(lt::kAlignments[0] == CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES &&
              lt::kAlignments[1] == CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES &&
              lt::kAlignments[2] == CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES &&
              lt::kAlignments[3] == CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES);
static_assert(sizeof(lt::Choice) == sizeof(Result) && offsetof(Result, algo) == 0);
static_assert(offsetof(lt::Choice, workspace_bytes) == offsetof(Result, workspaceSize));

struct Layout {
  cudaDataType type;
  size_t rows;
  size_t columns;
  size_t leading;

  bool is_fp8() const { return type == CUDA_R_8F_E4M3 || type == CUDA_R_8F_E5M2; }

  float at(const void* data, size_t row, size_t column) const {
    const DType ours = type == CUDA_R_8F_E4M3   ? DType::kF8E4M3FN
                       : type == CUDA_R_8F_E5M2 ? DType::kF8E5M2
                       : type == CUDA_R_16F     ? DType::kF16
                       : type == CUDA_R_16BF    ? DType::kBF16
                                                : DType::kF32;
    return jaxcoll::gpu::read_float(ours, static_cast<const std::byte*>(data),
                                    column * leading + row);
  }
};

const Layout& layout(cublasLtMatrixLayout_t handle) { return *reinterpret_cast<Layout*>(handle); }

// The other handles hold one number: whether A is transposed, or the workspace's size.
template <typename Handle>
cublasStatus_t create(Handle* handle) {
  *handle = reinterpret_cast<Handle>(new uint64_t(0));
  return CUBLAS_STATUS_SUCCESS;
}

uint64_t& number(void* handle) { return *static_cast<uint64_t*>(handle); }

cublasStatus_t destroy(void* handle) {
  delete &number(handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t unless(bool is_wrong) {
  return is_wrong ? CUBLAS_STATUS_NOT_SUPPORTED : CUBLAS_STATUS_SUCCESS;
}

}  // namespace

const char* cublasLtGetStatusName(cublasStatus_t) { return "refused by the stand-in"; }
cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { return create(handle); }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return destroy(handle); }
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t handle) { return destroy(handle); }
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* handle) {
  return create(handle);
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t handle) {
  return destroy(handle);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* handle, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
  return compute == CUBLAS_COMPUTE_32F && scale == CUDA_R_32F ? create(handle) : unless(true);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t bytes) {
  if (attribute != CUBLASLT_MATMUL_DESC_TRANSA || bytes != sizeof(int32_t)) return unless(true);
  number(handle) = *static_cast<const int32_t*>(value);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t handle,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t bytes) {
  if (attribute != CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES)
    return unless(bytes != sizeof(uint32_t));
  if (bytes == sizeof(uint64_t)) std::memcpy(&number(handle), value, bytes);
  return unless(bytes != sizeof(uint64_t));
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* handle, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t leading) {
  if (rows == 0 || columns == 0 || leading < static_cast<int64_t>(rows)) return unless(true);
  *handle = reinterpret_cast<cublasLtMatrixLayout_t>(
      new Layout{type, rows, columns, static_cast<size_t>(leading)});
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t handle) {
  delete &layout(handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t, cublasLtMatmulDesc_t operation, cublasLtMatrixLayout_t a_layout,
    cublasLtMatrixLayout_t b_layout, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t d_layout,
    cublasLtMatmulPreference_t preference, int, Result results[], int* found) {
  const Layout& a = layout(a_layout);
  const Layout& b = layout(b_layout);
  const Layout& d = layout(d_layout);
  const bool fits = number(operation) == CUBLAS_OP_T && a.rows == b.rows && d.rows == a.columns &&
                    d.columns == b.columns && d.type == CUDA_R_32F;
  const bool suits_fp8 = b.is_fp8() && (a.type == CUDA_R_8F_E4M3 || b.type == CUDA_R_8F_E4M3) &&
                         a.rows % 16 == 0 && d.rows % 16 == 0;
  *found = fits && (a.is_fp8() ? suits_fp8 : a.type == b.type) ? 1 : 0;
  results[0] = {{{number(preference)}}, number(preference), CUBLAS_STATUS_SUCCESS, 1, {}};
  return unless(*found == 0);
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void*,
                              cublasLtMatrixLayout_t, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t) {
  const auto bits = [](const void* address) { return reinterpret_cast<uintptr_t>(address); };
  if ((bits(a) | bits(b) | bits(d)) % 16 != 0 || bits(workspace) % 256 != 0 ||
      workspace_bytes < algorithm->data[0] || *static_cast<const float*>(beta) != 0) {
    return unless(true);
  }
  const Layout& out = layout(d_layout);
  for (size_t column = 0; column < out.columns; ++column) {
    for (size_t row = 0; row < out.rows; ++row) {
      float sum = 0;
      for (size_t k = 0; k < layout(a_layout).rows; ++k) {
        sum += layout(a_layout).at(a, k, row) * layout(b_layout).at(b, k, column);
      }
      static_cast<float*>(d)[column * out.leading + row] = *static_cast<const float*>(alpha) * sum;
    }
  }
  return CUBLAS_STATUS_SUCCESS;
}
