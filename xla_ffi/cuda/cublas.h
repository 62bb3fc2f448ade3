// The GEMM, from a cuBLASLt that is loaded at run time.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "cuda/cublas_abi.h"
#include "cuda/plan.h"

namespace jaxcoll::gpu {

// Where `Cublas` will find the library, which is loaded only for a program with a GEMM.
void set_cublas_path(const std::string& path);
// Throws if the library or one of its functions is missing.
void load_cublas();

// The GPU must be current when it is used.
class Cublas {
 public:
  explicit Cublas(int ordinal);

  // All share one workspace, so no two may run at once.
  void multiply(const Product& product, cudaStream_t stream);

 private:
  using Handle = std::unique_ptr<void, lt::Destroy*>;

  struct Recipe {
    Handle operation;
    Handle first;
    Handle second;
    Handle result;
    lt::Choice choice;
  };

  const Recipe& recipe(const Product& product);

  Handle context_;
  int multiprocessors_ = 0;
  void* workspace_ = nullptr;
  std::map<GemmShape, Recipe> recipes_;
};

}  // namespace jaxcoll::gpu
