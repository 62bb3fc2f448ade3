// The GEMM, from a cuBLASLt that is loaded at run time.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "cuda/cublas_abi.h"
#include "cuda/plan.h"

namespace jaxcoll::gpu {

// Throws if the library or one of its functions is missing. Only the first success counts.
void load_cublas(const std::string& path);

// For the GPU that is current when it is made and used.
class Cublas {
 public:
  Cublas();

  // Chooses an algorithm for `shape`, unless it has one.
  void prepare(const GemmShape& shape) { recipe(shape); }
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

  const Recipe& recipe(const GemmShape& shape);

  Handle context_;
  std::map<GemmShape, Recipe> recipes_;
};

}  // namespace jaxcoll::gpu
