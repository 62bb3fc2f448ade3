#include "kernels/reduce/reduce.h"

#include "kernels/paths.h"
#include "kernels/reduce/loops.h"

namespace jaxcoll {

bool can_reduce(DType type, ReduceOp op) {
  switch (type) {
    case DType::kOpaque:
    case DType::kF8E4M3FN:
    case DType::kF8E5M2:
      return false;
    case DType::kC64:
    case DType::kC128:
      return op == ReduceOp::kSum;
    case DType::kBool:
      return op != ReduceOp::kSum;
    default:
      return true;
  }
}

void reduce(DType type, ReduceOp op, Parts parts, size_t count, std::byte* out) {
  if (count == 0) return;
  if (type == DType::kC64 || type == DType::kC128) {
    type = type == DType::kC64 ? DType::kF32 : DType::kF64;
    count *= 2;
  }
  kernels::current_path().reduce->reduce({parts.data(), parts.size(), count, out}, type, op);
}

bool can_finish(DType type) {
  return type == DType::kF32 || type == DType::kBF16 || type == DType::kF16 ||
         type == DType::kF8E4M3FN || type == DType::kF8E5M2;
}

void finish(const Finish& how, Parts parts, size_t count, std::byte* out) {
  if (count == 0) return;
  kernels::current_path().reduce->finish({parts.data(), parts.size(), count, out}, how.type,
                                         how.divisor, how.bias, how.scale);
}

}  // namespace jaxcoll
