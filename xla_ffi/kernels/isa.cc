#include "kernels/isa.h"

#include <atomic>

#include "kernels/path.h"

#ifdef JAXCOLL_HAS_AVX2
#include <cpuid.h>
#endif

namespace jaxcoll {
namespace {

// Null if the build or the CPU lacks it.
const kernels::Path* avx2_path() {
#ifdef JAXCOLL_HAS_AVX2
  // The builtin also checks that the OS saves the registers, but older clangs lack its "f16c".
  __builtin_cpu_init();
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return &kernels::avx2::kPath;
  }
#endif
  return nullptr;
}

std::atomic<const kernels::Path*>& selected() {
  static std::atomic<const kernels::Path*> path =
      avx2_path() ? avx2_path() : &kernels::portable::kPath;
  return path;
}

}  // namespace

const kernels::Path& kernels::current_path() { return *selected().load(std::memory_order_relaxed); }

std::string_view vector_path() {
  return &kernels::current_path() == &kernels::portable::kPath ? "portable" : "avx2";
}

bool set_vector_path(std::string_view name) {
  const kernels::Path* path = nullptr;
  if (name == "portable") path = &kernels::portable::kPath;
  if (name == "avx2") path = avx2_path();
  if (path) selected().store(path, std::memory_order_relaxed);
  return path != nullptr;
}

}  // namespace jaxcoll
