// The primitives of the kind of word that is being compiled.
#pragma once

#ifdef JAXCOLL_AVX512BF16
#include "kernels/avx512/pairs.h"
#else
#include "kernels/avx512/singles.h"
#endif
