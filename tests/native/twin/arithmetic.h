// What the twins share. The tests flush subnormals, as the bf16 instructions always do.
#pragma once

#include <bit>
#include <cstdint>

namespace jaxcoll::kernels {

// A double holds the product exactly.
inline float fused_multiply_add(float x, float y, float z) {
  return static_cast<float>(double{x} * y + z);
}

inline float low_bf16(uint32_t pair) { return std::bit_cast<float>(pair << 16); }
inline float high_bf16(uint32_t pair) { return std::bit_cast<float>(pair & 0xffff0000); }

}  // namespace jaxcoll::kernels
