// Checks the compute kernels, on every vector path that the CPU has, against scalar references.
#include <cstdio>
#include <exception>
#include <string>

#include "gemm_check.h"
#include "kernels/paths.h"
#include "kernels_check.h"
#include "reduce_check.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace {

// XLA runs handlers with subnormals flushed. Threads started later inherit the flags.
void flush_subnormals() {
#if defined(__x86_64__)
  _mm_setcsr(_mm_getcsr() | 0x8040);
#elif defined(__aarch64__)
  uint64_t control = 0;
  asm volatile("mrs %0, fpcr" : "=r"(control));
  asm volatile("msr fpcr, %0" : : "r"(control | (1 << 24)));
#endif
}

}  // namespace

int main() {
  using namespace jaxcoll;
  flush_subnormals();
  try {
    check::require(!set_vector_path("mmx"), "an unknown vector path was accepted");
    check::require(set_vector_path("portable"), "the portable path was refused");
    for (const char* path : {"portable", "avx2", "avx512", "avx512bf16"}) {
      if (!set_vector_path(path)) {
        std::printf("%s: not available\n", path);
        continue;
      }
      check::require(vector_path() == path, "the vector path did not change");
      check::test_reduce();
      check::test_gemm();
      std::printf("%s: ok\n", path);
    }
  } catch (const std::exception& error) {
    std::fprintf(stderr, "FAILED on the %s path: %s\n", std::string(vector_path()).c_str(),
                 error.what());
    return 1;
  }
  return 0;
}
