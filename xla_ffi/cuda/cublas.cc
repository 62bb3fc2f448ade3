#include "cuda/cublas.h"

#include <dlfcn.h>

#include <atomic>

#include "protocol/error.h"

namespace jaxcoll::gpu {
namespace {

constexpr uint32_t kAlignment = 16;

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
  require_success(setter(handle, attribute, &value, sizeof(value)), "set an attribute");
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

}  // namespace

void load_cublas(const std::string& path) {
  if (loaded != nullptr) return;
  void* file = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (file == nullptr) throw Error(std::string(dlerror()));
  static const Library functions{file};
  loaded = &functions;
}

Cublas::Cublas() : context_(make(library().create, library().destroy)) {}

// cuBLAS is column-major, so to it our c is (n, m), and is transpose(our b) times our a.
const Cublas::Recipe& Cublas::recipe(const GemmShape& shape) {
  if (const auto found = recipes_.find(shape); found != recipes_.end()) return found->second;
  const Library& api = library();
  const auto layout = [&](DType type, size_t rows, size_t columns) {
    return make(api.create_layout, api.destroy_layout, cuda_type(type), rows, columns,
                static_cast<int64_t>(rows));
  };
  Recipe made{make(api.create_operation, api.destroy_operation, lt::kCompute32F, CUDA_R_32F),
              layout(shape.b_type, shape.k, shape.n),
              layout(shape.a_type, shape.k, shape.m),
              layout(DType::kF32, shape.n, shape.m),
              {}};
  set(api.set_operation, made.operation.get(), lt::kTransposeA, lt::kTransposed);

  const Handle preference = make(api.create_preference, api.destroy_preference);
  set<uint64_t>(api.set_preference, preference.get(), lt::kMaxWorkspaceBytes,
                shape.workspace_bytes);
  for (const int attribute : lt::kAlignments) {
    set(api.set_preference, preference.get(), attribute, kAlignment);
  }
  int found = 0;
  const int status =
      api.choose(context_.get(), made.operation.get(), made.first.get(), made.second.get(),
                 made.result.get(), made.result.get(), preference.get(), 1, &made.choice, &found);
  if (status != 0 || found == 0) {
    throw Error("cuBLASLt has no GEMM of these types for M=", shape.m, ", N=", shape.n,
                ", K=", shape.k, " (", api.status_name(status), "). Use JAXCOLL_BACKEND=lax");
  }
  return recipes_.emplace(shape, std::move(made)).first->second;
}

void Cublas::multiply(const Product& product, cudaStream_t stream) {
  const Recipe& how = recipe(product.shape);
  const float one = 1;
  const float zero = 0;
  require_success(
      library().multiply(context_.get(), how.operation.get(), &one, product.b, how.first.get(),
                         product.a, how.second.get(), &zero, product.c, how.result.get(), product.c,
                         how.result.get(), how.choice.algorithm, product.workspace,
                         product.shape.workspace_bytes, stream),
      "multiply");
}

}  // namespace jaxcoll::gpu
