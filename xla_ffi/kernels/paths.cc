#include "kernels/paths.h"

#include <algorithm>
#include <atomic>

#include "kernels/words.h"

#ifdef JAXCOLL_X86
#include <cpuid.h>
#endif

namespace jaxcoll {
namespace {

using kernels::Isa;

std::vector<Isa> detect() {
  using namespace kernels;
  std::vector<Isa> found = {{"portable", &portable::kPath}};
#ifdef JAXCOLL_X86
  // The builtin also checks that the OS saves the registers, but older clangs lack its "f16c".
  __builtin_cpu_init();
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (!f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.insert(found.begin(), {"avx2", &avx2::kPath});
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512vl")) return found;
  found.insert(found.begin(), {"avx512", &avx2::kPath, &avx512::kLoops});
  if (!__builtin_cpu_supports("avx512bf16") || !__builtin_cpu_supports("avx512vbmi")) return found;
  // Intel's cores multiply pairs of bf16 more slowly than twice as many f32.
  found.insert(found.begin() + (__builtin_cpu_is("amd") ? 0 : 1),
               {"avx512bf16", &avx2::kPath, &avx512::kLoops, &avx512bf16::kLoops});
#endif
  return found;
}

// Never freed, since work may be in flight at exit.
const std::vector<Isa>& available() {
  static const auto* const kAll = new std::vector<Isa>(detect());
  return *kAll;
}

std::atomic<const Isa*>& selected() {
  static std::atomic<const Isa*> isa = available().data();
  return isa;
}

}  // namespace

const Isa& kernels::current_isa() { return *selected().load(std::memory_order_acquire); }

std::vector<std::string_view> vector_paths() {
  std::vector<std::string_view> names;
  for (const Isa& isa : available()) names.emplace_back(isa.name);
  return names;
}

std::string_view vector_path() { return kernels::current_isa().name; }

bool set_vector_path(std::string_view name) {
  const auto isa = std::ranges::find(available(), name, &Isa::name);
  if (isa == available().end()) return false;
  selected().store(&*isa, std::memory_order_release);
  return true;
}

}  // namespace jaxcoll
