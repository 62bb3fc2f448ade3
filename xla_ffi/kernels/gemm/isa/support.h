// What the GEMM loops of all instruction sets share.
#pragma once

#include "kernels/gemm/kernel.h"
#include "kernels/simd/vector.h"

#define JAXCOLL_STRINGIZE(name) #name
#define JAXCOLL_NAME_OF(name) JAXCOLL_STRINGIZE(name)

// A constant, so that loading the library runs no instruction that the CPU may lack.
#define JAXCOLL_DEFINE_ISA(list)                                         \
  extern constinit const Isa kIsa = {JAXCOLL_NAME_OF(JAXCOLL_ISA), list, \
                                     sizeof(list) / sizeof(Kernel)}

namespace jaxcoll::kernels::JAXCOLL_ISA {

// Calls body.template operator()<type>().
template <class Body>
JAXCOLL_INLINE auto with_type(DType type, const Body& body) {
  switch (type) {
    case DType::kS8:
      return body.template operator()<DType::kS8>();
    case DType::kF8E4M3FN:
      return body.template operator()<DType::kF8E4M3FN>();
    case DType::kF8E5M2:
      return body.template operator()<DType::kF8E5M2>();
    case DType::kF16:
      return body.template operator()<DType::kF16>();
    case DType::kBF16:
      return body.template operator()<DType::kBF16>();
    case DType::kF32:
      return body.template operator()<DType::kF32>();
    default:
      __builtin_trap();  // excluded by is_gemm_operand
  }
}

// Keeps a Prefetch in registers while a loop issues it. kCache is the level.
template <int kCache>
class Fetcher {
 public:
  JAXCOLL_INLINE explicit Fetcher(const Prefetch& ahead)
      : base_(ahead.base),
        lines_(ahead.lines),
        next_(ahead.offsets),
        end_(ahead.offsets + ahead.count) {}

  JAXCOLL_INLINE void step() {
    if (next_ != end_) prefetch_lines<kCache>(base_ + *next_++, lines_);
  }

  JAXCOLL_INLINE void leave_rest(Prefetch& ahead) const {
    ahead.offsets = next_;
    ahead.count = end_ - next_;
  }

 private:
  const uintptr_t base_;
  const int64_t lines_;
  const int64_t* next_;
  const int64_t* const end_;
};

}  // namespace jaxcoll::kernels::JAXCOLL_ISA
