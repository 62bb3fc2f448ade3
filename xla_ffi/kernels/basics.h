// What the inner loops share with the code around them.
#pragma once

#include <cstdint>

// The inner loops are compiled once for each instruction set. Of a function that they share, the
// linker would keep one copy, and might hand the AVX2 one to a CPU without AVX2. So they may call
// only functions that are marked like this, or that are not inline at all.
#define JAXCOLL_ALWAYS_INLINE [[gnu::always_inline]] inline

namespace jaxcoll::kernels {

inline constexpr int64_t kCacheLine = 64;

JAXCOLL_ALWAYS_INLINE constexpr int64_t lesser(int64_t x, int64_t y) { return x < y ? x : y; }
JAXCOLL_ALWAYS_INLINE constexpr int64_t greater(int64_t x, int64_t y) { return x < y ? y : x; }

}  // namespace jaxcoll::kernels
