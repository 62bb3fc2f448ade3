// The primitives of the kind of word that is being compiled.
#pragma once

#ifdef JAXCOLL_PAIRS
#include "kernels/gemm/isa/avx512/pairs.h"
#else
#include "kernels/gemm/isa/avx512/singles.h"
#endif
