// The primitives of the kind of word that is being compiled.
#pragma once

#if JAXCOLL_PER_WORD == 4
#include "kernels/gemm/isa/avx512/quads.h"
#elif JAXCOLL_PER_WORD == 2
#include "kernels/gemm/isa/avx512/pairs.h"
#else
#include "kernels/gemm/isa/avx512/singles.h"
#endif

namespace jaxcoll::kernels::JAXCOLL_ISA {

inline constexpr bool kHasIntegerSums = kPerWord == 4;

JAXCOLL_INLINE F32 to_float(Sum x) { return __builtin_convertvector(x, F32); }

}  // namespace jaxcoll::kernels::JAXCOLL_ISA
