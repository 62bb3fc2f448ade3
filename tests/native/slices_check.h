// Checks gemm() on problems that it cuts along K.
#pragma once

#include "packed_check.h"

namespace jaxcoll::check {

inline int64_t slices_of(const Matrix& a, const Matrix& b) {
  const Gemm problem = {a.count, b.count, a.depth, a.operand(), b.operand(), !b.k_major, nullptr};
  return kernels::count_slices(kernels::Plan(*path, problem));
}

// Blocks of 96 and 50 move the cuts, and a team of 3 also cuts the columns.
inline void test_sliced_weights(bool k_major) {
  constexpr Blocks kOfB[] = {kUnscaled, kPerRow, {1, 32}, {1, 32}, {3, 96}, {kAll, 50}};
  constexpr Blocks kOfA[] = {kUnscaled, kPerRow, {1, 32}};
  int sliced = 0;
  for (const Format& format : {kS4, kE2M1, kS8, kE4M3, kBF16, kF32}) {
    for (const int64_t m : {int64_t{1}, between(2, 4), between(5, 8), between(9, 20)}) {
      for (const Format& a : {kS8, kBF16}) {
        const int64_t k = k_major ? between(2000, 2500) : m < 9 ? between(16384, 16500) : 2051;
        const int64_t n = k_major ? between(130, 150) : m < 9 ? between(17, 20) : 131;
        const Matrix left(a, m, k, false, pick(kOfA));
        const Matrix right = any_weight(format, n, k, k_major, pick(kOfB));
        if (slices_of(left, right) == 1) continue;
        ++sliced;
        check_product("slices", left, right);
      }
    }
  }
  require(sliced >= 12, "deep problems were not sliced");
}

// What one slice finds must survive the others, and the last pass has parts of its own.
inline void test_sums_of_slices() {
  constexpr uint32_t kInfinity = 0x7f80;
  Matrix a(kBF16, 16, 1031, false, kUnscaled);
  const Matrix b(kBF16, 1027, a.depth, true, kUnscaled);
  a.set(0, 0, kInfinity);
  a.set(1, 0, kInfinity);
  a.set(1, a.depth - 1, kInfinity);
  require(slices_of(a, b) == 2, "the problem is not cut as this test needs");
  check_product("sums of slices", a, b);
}

inline void test_slices() {
  for (const bool k_major : {true, false}) test_sliced_weights(k_major);
  test_sums_of_slices();
}

}  // namespace jaxcoll::check
