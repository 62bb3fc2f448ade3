// A cuBLASLt on the host, written against NVIDIA's header and manual. It multiplies column-major
// matrices, and refuses what the real one does not offer on Hopper.
#pragma GCC visibility push(default)
#include <cublasLt.h>
#pragma GCC visibility pop

#include <cstddef>
#include <cstring>
#include <map>
#include <vector>

#include "cuda/cublas_abi.h"
#include "cuda/device/numbers.h"
#include "fake_streams.h"

namespace {

namespace lt = jaxcoll::gpu::lt;
using Result = cublasLtMatmulHeuristicResult_t;
using jaxcoll::DType;

static_assert(lt::kCompute32F == CUBLAS_COMPUTE_32F);
static_assert(lt::kTransposeA == CUBLASLT_MATMUL_DESC_TRANSA && lt::kTransposed == CUBLAS_OP_T);
static_assert(lt::kMultiprocessors == CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET);
static_assert(lt::kScalePointers[0] == CUBLASLT_MATMUL_DESC_A_SCALE_POINTER &&
              lt::kScalePointers[1] == CUBLASLT_MATMUL_DESC_B_SCALE_POINTER &&
              lt::kScaleModes[0] == CUBLASLT_MATMUL_DESC_A_SCALE_MODE &&
              lt::kScaleModes[1] == CUBLASLT_MATMUL_DESC_B_SCALE_MODE);
static_assert(lt::kScalar == CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F &&
              lt::kOuterVector == CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F &&
              lt::kVector128 == CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F &&
              lt::kBlock128 == CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F);
static_assert(lt::kMaxWorkspaceBytes == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);
static_assert(lt::kAlignments[0] == CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES &&
              lt::kAlignments[1] == CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES &&
              lt::kAlignments[2] == CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES &&
              lt::kAlignments[3] == CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES);
static_assert(sizeof(lt::Choice) == sizeof(Result) && offsetof(Result, algo) == 0);
static_assert(offsetof(lt::Choice, workspace_bytes) == offsetof(Result, workspaceSize));

struct Layout {
  DType type;
  size_t rows;
  size_t columns;
  size_t leading;

  bool is_fp8() const { return size_of(type) == 1; }
  bool is_aligned() const { return leading * size_of(type) % 16 == 0; }
};

// Any handle but a layout. One that is not set is 0.
using Attributes = std::map<int, uint64_t>;

const Layout& layout(cublasLtMatrixLayout_t handle) { return *reinterpret_cast<Layout*>(handle); }
Attributes& attributes(void* handle) { return *static_cast<Attributes*>(handle); }

template <typename Handle>
cublasStatus_t create(Handle* handle) {
  *handle = reinterpret_cast<Handle>(new Attributes);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t destroy(void* handle) {
  delete &attributes(handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t unless(bool is_wrong) {
  return is_wrong ? CUBLAS_STATUS_NOT_SUPPORTED : CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t set(void* handle, int attribute, const void* value, size_t bytes, bool is_wide) {
  if (bytes != (is_wide ? 8 : 4)) return unless(true);
  std::memcpy(&(attributes(handle)[attribute] = 0), value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

// A or B, as `count` vectors of length `k`.
struct Operand {
  Operand(Attributes& operation, int side, const Layout& stored)
      : layout(stored),
        is_k_first(side == 1 || operation[lt::kTransposeA] == CUBLAS_OP_T),
        k(is_k_first ? stored.rows : stored.columns),
        count(is_k_first ? stored.columns : stored.rows),
        mode(static_cast<int>(operation[lt::kScaleModes[side]])),
        scales(reinterpret_cast<const float*>(operation[lt::kScalePointers[side]])) {}

  bool has_blocks() const { return mode == lt::kVector128 || mode == lt::kBlock128; }

  bool is_supported() const {
    if (!layout.is_fp8()) return mode == lt::kScalar && scales == nullptr && layout.is_aligned();
    return is_k_first && k % 16 == 0 && layout.is_aligned() &&
           reinterpret_cast<uintptr_t>(scales) % 16 == 0 && (scales || mode == lt::kScalar) &&
           (!has_blocks() || count % 4 == 0);
  }

  float scale(size_t index, size_t at) const {
    if (mode == lt::kOuterVector) return scales[index];
    if (mode == lt::kVector128) return scales[at / 128 * count + index];
    if (mode == lt::kBlock128) return scales[index / 128 * ((k + 511) / 512 * 4) + at / 128];
    return scales != nullptr ? *scales : 1;
  }

  std::vector<double> read(const void* data) const {
    std::vector<double> values(count * k);
    for (size_t i = 0; i < values.size(); ++i) {
      const size_t index = i / k;
      const size_t at = i % k;
      const size_t place = is_k_first ? index * layout.leading + at : at * layout.leading + index;
      values[i] = double{scale(index, at)} *
                  jaxcoll::gpu::read_float(layout.type, static_cast<const std::byte*>(data), place);
    }
    return values;
  }

  Layout layout;
  bool is_k_first;
  size_t k;
  size_t count;
  int mode;
  const float* scales;
};

bool is_supported(const Operand& a, const Operand& b, const Layout& d) {
  if (!a.is_supported() || !b.is_supported() || !d.is_aligned() || d.is_fp8()) return false;
  if (a.k != b.k || d.rows != a.count || d.columns != b.count) return false;
  if (!a.layout.is_fp8()) {
    return a.layout.type == b.layout.type && (d.type == DType::kF32 || d.type == a.layout.type);
  }
  const bool do_modes_agree =
      a.has_blocks() ? b.has_blocks() && b.mode != lt::kBlock128 : a.mode == b.mode;
  return b.layout.is_fp8() && do_modes_agree && d.rows % 16 == 0 &&
         (a.layout.type == DType::kF8E4M3FN || b.layout.type == DType::kF8E4M3FN);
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
  const bool is_pointer = attribute == lt::kScalePointers[0] || attribute == lt::kScalePointers[1];
  return set(handle, attribute, value, bytes, is_pointer);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t handle,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t bytes) {
  return set(handle, attribute, value, bytes, attribute == lt::kMaxWorkspaceBytes);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* handle, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t leading) {
  if (rows == 0 || columns == 0 || leading < static_cast<int64_t>(rows)) return unless(true);
  const DType ours = type == CUDA_R_8F_E4M3   ? DType::kF8E4M3FN
                     : type == CUDA_R_8F_E5M2 ? DType::kF8E5M2
                     : type == CUDA_R_16F     ? DType::kF16
                     : type == CUDA_R_16BF    ? DType::kBF16
                                              : DType::kF32;
  *handle = reinterpret_cast<cublasLtMatrixLayout_t>(
      new Layout{ours, rows, columns, static_cast<size_t>(leading)});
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
  *found = is_supported({attributes(operation), 0, layout(a_layout)},
                        {attributes(operation), 1, layout(b_layout)}, layout(d_layout));
  const uint64_t workspace = attributes(preference)[lt::kMaxWorkspaceBytes];
  results[0] = {{{workspace}}, workspace, CUBLAS_STATUS_SUCCESS, 1, {}};
  return unless(*found == 0);
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t operation, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void*,
                              cublasLtMatrixLayout_t, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
  const auto bits = [](const void* address) { return reinterpret_cast<uintptr_t>(address); };
  const Operand first(attributes(operation), 0, layout(a_layout));
  const Operand second(attributes(operation), 1, layout(b_layout));
  const Layout out = layout(d_layout);
  if (!is_supported(first, second, out) || (bits(a) | bits(b) | bits(d)) % 16 != 0 ||
      bits(workspace) % 256 != 0 || workspace_bytes < algorithm->data[0] ||
      *static_cast<const float*>(beta) != 0 || *static_cast<const float*>(alpha) != 1) {
    return unless(true);
  }
  const auto multiply = [=] {
    const std::vector<double> left = first.read(a);
    const std::vector<double> right = second.read(b);
    for (size_t i = 0; i < out.rows * out.columns; ++i) {
      const double* row = &left[i % out.rows * first.k];
      const double* column = &right[i / out.rows * first.k];
      double sum = 0;
      for (size_t k = 0; k < first.k; ++k) sum += row[k] * column[k];
      jaxcoll::gpu::write_float(out.type, static_cast<std::byte*>(d),
                                i / out.rows * out.leading + i % out.rows, static_cast<float>(sum));
    }
  };
  // The modes of the weight and of `a`, and the multiprocessors that it may use.
  const std::string name = "gemm:" + std::to_string(first.mode) + std::to_string(second.mode) +
                           ":" + std::to_string(attributes(operation)[lt::kMultiprocessors]);
  return unless(fake::enqueue(stream, name, multiply) != cudaSuccess);
}
