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
  JAXCOLL_ALWAYS_INLINE bool operator==(const Range& other) const {
    return begin == other.begin && end == other.end;
  }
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

JAXCOLL_ALWAYS_INLINE int64_t bits_of(const Operand& x) { return format_of(x.type).bits; }
// Not for 4 bits.
JAXCOLL_ALWAYS_INLINE int64_t element_size(const Operand& x) { return bits_of(x) / 8; }

// The distances in bytes between the rows of the operands as they are stored.
JAXCOLL_ALWAYS_INLINE int64_t a_stride(const Gemm& p) {
  return (p.k + p.other_k) * element_size(p.a);
}
JAXCOLL_ALWAYS_INLINE int64_t b_stride(const Gemm& p) {
  return ceil_div((p.transpose_b ? p.k + p.other_k : p.n) * bits_of(p.b), 8);
}

JAXCOLL_ALWAYS_INLINE const std::byte* a_at(const Gemm& p, int64_t i, int64_t k) {
  return static_cast<const std::byte*>(p.a.data) + i * a_stride(p) + k * element_size(p.a);
}

// Where a kernel reads `b`: all of it as it is stored, or an unpacked block.
struct Weights {
  const std::byte* data;
  int64_t stride;  // of its rows, in bytes
  int64_t bits;
  bool is_transposed;
  int64_t first_k = 0;  // the element at `data`
  int64_t first_j = 0;

  // The distance in bytes to the element (k, j).
  JAXCOLL_ALWAYS_INLINE int64_t offset(int64_t k, int64_t j) const {
    k -= first_k;
    j -= first_j;
    return (is_transposed ? j : k) * stride + ((is_transposed ? k : j) * bits >> 3);
  }
  JAXCOLL_ALWAYS_INLINE const std::byte* at(int64_t k, int64_t j) const {
    return data + offset(k, j);
  }
};

JAXCOLL_ALWAYS_INLINE Weights stored_weights(const Gemm& p) {
  return {static_cast<const std::byte*>(p.b.data), b_stride(p), bits_of(p.b), p.transpose_b};
}

// Whether only the kernels that say so can read `b` as it is stored.
JAXCOLL_ALWAYS_INLINE bool is_packed(const Operand& b) {
  return bits_of(b) == 4 || b.scale.zero_points != nullptr;
}

}  // namespace jaxcoll::kernels
