// What both kinds of word share. As in simd/, nothing in this folder may call an inline function
// or template from outside.
#pragma once

// GCC 12 warns about the operands that its own intrinsics leave undefined.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "kernels/simd/vector.h"
#include "kernels/words.h"

namespace jaxcoll::kernels::JAXCOLL_PATH {

using Words = __m512i;

inline constexpr int kPanelVectors = kWordColumns / kLanes;

// `count` may be negative, or more than 64.
JAXCOLL_INLINE uint64_t first_bits(int64_t count) {
  return count >= 64 ? ~uint64_t{0} : count <= 0 ? 0 : (uint64_t{1} << count) - 1;
}

// Bytes outside the mask are zero, and are not read.
JAXCOLL_INLINE Words load_bytes(const std::byte* in, uint64_t mask) {
  return _mm512_maskz_loadu_epi8(mask, in);
}

// Constants for permutes.
template <class T, int kCount>
struct Table {
  alignas(kVectorBytes) T values[kCount];

  JAXCOLL_INLINE Words vector(int i) const {
    return load<Words>(reinterpret_cast<const std::byte*>(values) + i * kVectorBytes);
  }
};

template <class T, int kCount, class Rule>
consteval Table<T, kCount> make_table(Rule rule) {
  Table<T, kCount> table = {};
  for (int i = 0; i < kCount; ++i) table.values[i] = static_cast<T>(rule(i));
  return table;
}

// Keeps a Prefetch in registers while a loop issues it.
class Fetcher {
 public:
  JAXCOLL_INLINE explicit Fetcher(const Prefetch& ahead)
      : base_(ahead.base),
        lines_(ahead.lines),
        next_(ahead.offsets),
        end_(ahead.offsets + ahead.count) {}

  JAXCOLL_INLINE void step() {
    if (next_ != end_) prefetch_lines<2>(base_ + *next_++, lines_);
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

}  // namespace jaxcoll::kernels::JAXCOLL_PATH
