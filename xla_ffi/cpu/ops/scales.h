// Turns block scales of any shape into the two index maps that the GEMM takes.
#pragma once

#include <vector>

#include "kernels/gemm/gemm.h"
#include "protocol/requests.h"

namespace jaxcoll {

class ScaleMap {
 public:
  // With `ranks` above 1, the operand is gathered along `gathered`, and the ranks' scale arrays lie
  // one after another.
  ScaleMap(const ScaledArray& operand, size_t k_dimension, size_t gathered = 0, int ranks = 1);

  // For the rows of `a`, or the columns of `b`, from `first` on.
  Scale over(const float* values, size_t first = 0) const;

 private:
  std::vector<int64_t> outer_;  // empty: all zero
  std::vector<int64_t> inner_;
};

}  // namespace jaxcoll
