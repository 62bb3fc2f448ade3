// The primitives of the instruction set that is being compiled.
#pragma once

#if JAXCOLL_VECTOR_BYTES == 32
#include "kernels/simd/avx2.h"
#else
#include "kernels/simd/portable.h"
#endif
