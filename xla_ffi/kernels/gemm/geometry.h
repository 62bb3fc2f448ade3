// Ranges and addresses within a GEMM. All of it is inlined, so the inner loops may call it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/basics.h"
#include "kernels/gemm/gemm.h"

namespace jaxcoll::kernels {

inline constexpr int64_t kFloatBytes = sizeof(float);
inline constexpr int64_t kColumnUnit = 64;  // tasks and blocks start at multiples of this

JAXCOLL_ALWAYS_INLINE constexpr int64_t ceil_div(int64_t x, int64_t y) { return (x + y - 1) / y; }
JAXCOLL_ALWAYS_INLINE constexpr int64_t round_up(int64_t x, int64_t y) {
  return ceil_div(x, y) * y;
}

// A row length in floats that is an odd number of cache lines, so rows fall into different sets.
JAXCOLL_ALWAYS_INLINE constexpr int64_t padded_stride(int64_t length) {
  return (ceil_div(length, 16) | 1) * 16;
}

struct Range {
  int64_t begin;
  int64_t end;

  JAXCOLL_ALWAYS_INLINE int64_t size() const { return end - begin; }
  // Up to `length` of it, from `first` on.
  JAXCOLL_ALWAYS_INLINE Range part(int64_t first, int64_t length) const {
    return {first, lesser(first + length, end)};
  }
};

// One of `parts` nearly equal pieces of a range, which are cut at multiples of `unit` into it.
JAXCOLL_ALWAYS_INLINE Range piece(Range whole, int64_t unit, int64_t parts, int64_t index) {
  const int64_t units = ceil_div(whole.size(), unit);
  const int64_t before = units / parts * index + lesser(index, units % parts);
  const int64_t own = units / parts + (index < units % parts);
  return whole.part(lesser(whole.begin + before * unit, whole.end), own * unit);
}

JAXCOLL_ALWAYS_INLINE int64_t element_size(const Operand& x) {
  return static_cast<int64_t>(size_of(x.type));
}

// The distances in bytes between the rows of the operands as they are stored.
JAXCOLL_ALWAYS_INLINE int64_t a_stride(const Gemm& p) { return p.k * element_size(p.a); }
JAXCOLL_ALWAYS_INLINE int64_t b_stride(const Gemm& p) {
  return (p.transpose_b ? p.k : p.n) * element_size(p.b);
}

// The distance in bytes from the start of `b` to its element (k, j).
JAXCOLL_ALWAYS_INLINE int64_t b_offset(const Gemm& p, int64_t k, int64_t j) {
  return (p.transpose_b ? j * p.k + k : k * p.n + j) * element_size(p.b);
}

JAXCOLL_ALWAYS_INLINE const std::byte* a_at(const Gemm& p, int64_t i, int64_t k) {
  return static_cast<const std::byte*>(p.a.data) + (i * p.k + k) * element_size(p.a);
}
JAXCOLL_ALWAYS_INLINE const std::byte* b_at(const Gemm& p, int64_t k, int64_t j) {
  return static_cast<const std::byte*>(p.b.data) + b_offset(p, k, j);
}

}  // namespace jaxcoll::kernels
