// The primitives of the path that is being compiled.
#pragma once

#ifdef JAXCOLL_AVX2
#include "kernels/simd/avx2.h"
#else
#include "kernels/simd/portable.h"
#endif
