#include "cuda/cublas.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <mutex>

#include "cuda/memory.h"
#include "protocol/error.h"

namespace jaxcoll::gpu {
namespace {

constexpr uint32_t kAlignment = 16;
constexpr size_t kWorkspaceBytes = size_t{32} << 20;  // what NVIDIA advises for Hopper

struct Library {
  void* file;

  template <typename Function>
  Function* find(const char* name) const {
    void* address = dlsym(file, name);
    if (address == nullptr) throw Error("cuBLASLt lacks the function ", name);
    return reinterpret_cast<Function*>(address);
  }

  lt::Create* create = find<lt::Create>("cublasLtCreate");
  lt::Destroy* destroy = find<lt::Destroy>("cublasLtDestroy");
  lt::CreateOperation* create_operation = find<lt::CreateOperation>("cublasLtMatmulDescCreate");
  lt::SetAttribute* set_operation = find<lt::SetAttribute>("cublasLtMatmulDescSetAttribute");
  lt::Destroy* destroy_operation = find<lt::Destroy>("cublasLtMatmulDescDestroy");
  lt::CreateLayout* create_layout = find<lt::CreateLayout>("cublasLtMatrixLayoutCreate");
  lt::Destroy* destroy_layout = find<lt::Destroy>("cublasLtMatrixLayoutDestroy");
  lt::Create* create_preference = find<lt::Create>("cublasLtMatmulPreferenceCreate");
  lt::SetAttribute* set_preference = find<lt::SetAttribute>("cublasLtMatmulPreferenceSetAttribute");
  lt::Destroy* destroy_preference = find<lt::Destroy>("cublasLtMatmulPreferenceDestroy");
  lt::Choose* choose = find<lt::Choose>("cublasLtMatmulAlgoGetHeuristic");
  lt::Multiply* multiply = find<lt::Multiply>("cublasLtMatmul");
  lt::StatusName* status_name = find<lt::StatusName>("cublasLtGetStatusName");
};

std::mutex loading;
std::string path;
std::atomic<const Library*> loaded;

const Library& library() {
  if (loaded == nullptr) throw Error("cuBLASLt is not loaded");
  return *loaded;
}

void require_success(int status, const char* action) {
  if (status != 0) throw Error("cuBLASLt failed to ", action, ": ", library().status_name(status));
}

template <typename Create, typename... Arguments>
std::unique_ptr<void, lt::Destroy*> make(Create* create, lt::Destroy* destroy,
                                         Arguments... arguments) {
  void* handle = nullptr;
  require_success(create(&handle, arguments...), "create a handle");
  return {handle, destroy};
}

template <typename T>
void set(lt::SetAttribute* setter, void* handle, int attribute, T value) {
  require_success(setter(handle, attribute, static_cast<const void*>(&value), sizeof(T)),
                  "set an attribute");
}

cudaDataType_t cuda_type(DType type) {
  switch (type) {
    case DType::kF8E4M3FN:
      return CUDA_R_8F_E4M3;
    case DType::kF8E5M2:
      return CUDA_R_8F_E5M2;
    case DType::kF16:
      return CUDA_R_16F;
    case DType::kBF16:
      return CUDA_R_16BF;
    case DType::kF32:
      return CUDA_R_32F;
    default:
      throw Error("the custom call is malformed: cuBLASLt is not given floats");
  }
}

int32_t scale_mode(Scaling scaling) {
  switch (scaling) {
    case Scaling::kOuter:
      return lt::kOuterVector;
    case Scaling::kVector128:
      return lt::kVector128;
    case Scaling::kBlock128:
      return lt::kBlock128;
    default:
      return lt::kScalar;
  }
}

void point_to_scales(void* operation, const Product& product) {
  if (product.shape.a_scaling == Scaling::kAfter) return;
  set(library().set_operation, operation, lt::kScalePointers[0], product.b_scales);
  set(library().set_operation, operation, lt::kScalePointers[1], product.a_scales);
}

}  // namespace

void set_cublas_path(const std::string& file) {
  const std::scoped_lock lock(loading);
  path = file;
}

void load_cublas() {
  const std::scoped_lock lock(loading);
  if (loaded != nullptr) return;
  void* file = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (file == nullptr) {
    throw Error("the fused matmuls need cuBLASLt 13 (", dlerror(),
                "). Install nvidia-cublas, or use JAXCOLL_BACKEND=lax");
  }
  static const Library functions{file};
  loaded = &functions;
}

Cublas::Cublas(int ordinal) : context_(nullptr, nullptr) {
  load_cublas();
  context_ = make(library().create, library().destroy);
  require_cuda(cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, ordinal),
               "count multiprocessors");
  workspace_ = pointer<void>(allocate(ordinal, kWorkspaceBytes));
}

// cuBLAS is column-major, so to it our c is (n, m), its A is our b, and its B our a.
const Cublas::Recipe& Cublas::recipe(const Product& product) {
  const GemmShape& shape = product.shape;
  if (const auto found = recipes_.find(shape); found != recipes_.end()) return found->second;
  const Library& api = library();
  const auto layout = [&](DType type, size_t rows, size_t columns, size_t stride) {
    return make(api.create_layout, api.destroy_layout, cuda_type(type), rows, columns,
                static_cast<int64_t>(stride));
  };
  Recipe made{make(api.create_operation, api.destroy_operation, lt::kCompute32F, CUDA_R_32F),
              shape.is_b_k_by_n ? layout(shape.b_type, shape.n, shape.k, shape.b_stride)
                                : layout(shape.b_type, shape.k, shape.n, shape.b_stride),
              layout(shape.a_type, shape.k, shape.m, shape.k),
              layout(shape.c_type, shape.n, shape.m, shape.c_stride),
              {}};
  void* operation = made.operation.get();
  if (!shape.is_b_k_by_n) set(api.set_operation, operation, lt::kTransposeA, lt::kTransposed);
  if (shape.busy_blocks > 0) {
    set<int32_t>(api.set_operation, operation, lt::kMultiprocessors,
                 std::max(multiprocessors_ - shape.busy_blocks, 1));
  }
  if (shape.a_scaling != Scaling::kAfter) {
    set(api.set_operation, operation, lt::kScaleModes[0], scale_mode(shape.b_scaling));
    set(api.set_operation, operation, lt::kScaleModes[1], scale_mode(shape.a_scaling));
  }
  point_to_scales(operation, product);  // the choice of an algorithm looks at them too

  const Handle preference = make(api.create_preference, api.destroy_preference);
  set<uint64_t>(api.set_preference, preference.get(), lt::kMaxWorkspaceBytes, kWorkspaceBytes);
  for (const int attribute : lt::kAlignments) {
    set(api.set_preference, preference.get(), attribute, kAlignment);
  }
  int found = 0;
  const int status =
      api.choose(context_.get(), made.operation.get(), made.first.get(), made.second.get(),
                 made.result.get(), made.result.get(), preference.get(), 1, &made.choice, &found);
  if (status != 0 || found == 0) {
    throw Error("cuBLASLt has no GEMM of these types and scales for M=", shape.m, ", N=", shape.n,
                ", K=", shape.k, " (", api.status_name(status), "). Use JAXCOLL_BACKEND=lax");
  }
  return recipes_.emplace(shape, std::move(made)).first->second;
}

void Cublas::multiply(const Product& product, cudaStream_t stream) {
  const Recipe& how = recipe(product);
  point_to_scales(how.operation.get(), product);
  const float one = 1;
  const float zero = 0;
  require_success(library().multiply(context_.get(), how.operation.get(), &one, product.b,
                                     how.first.get(), product.a, how.second.get(), &zero, product.c,
                                     how.result.get(), product.c, how.result.get(),
                                     how.choice.algorithm, workspace_, kWorkspaceBytes, stream),
                  "multiply");
}

}  // namespace jaxcoll::gpu
