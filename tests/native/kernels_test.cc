// Checks the compute kernels against scalar references. The arguments name vector paths, and none
// means all. A path that the CPU lacks runs on a twin of its instructions, as does "twin-NAME".
// "--brief" comes first, and leaves out most products. Only x86 has twins.
#include <cstdio>
#include <exception>
#include <string>

#include "copy_check.h"
#include "gemm_check.h"
#include "kernels_check.h"
#include "packed_check.h"
#include "plan_check.h"
#include "quantize_check.h"
#include "reduce_check.h"
#include "slices_check.h"

#if defined(__x86_64__)
#include <xmmintrin.h>

#include "twin/kernels/gemm/isa/amx/instructions.h"
#include "twin/paths.h"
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

void test_products(const jaxcoll::kernels::Path& path) {
  using namespace jaxcoll;
  check::path = &path;
  check::test_plans();
  check::test_packed();
  check::test_slices();
  const std::string name = path.name;
  // The other kernels of these are those of the next path.
  if (name.ends_with("vnni") || name == "neondot" || name == "neoni8mm") {
    for (const bool k_major : {true, false}) {
      check::test_integers(k_major);
      check::test_thin_blocks(k_major);
    }
  } else {
    check::test_gemm();
  }
  check::path = nullptr;
}

void test_natively(const jaxcoll::kernels::Path& path) {
  using namespace jaxcoll;
  check::require(vector_path() == path.name, "the vector path did not change");
  if (!std::string(path.name).starts_with("neon")) {  // those share the portable loops
    check::test_reduce();
    check::test_quantize();
  }
  test_products(path);
}

#ifdef __x86_64__
// Only a product that uses the tiles asks for them, and one that is refused does without.
void test_tile_permission() {
  using namespace jaxcoll::check;
  auto& permission = jaxcoll::kernels::tile_permission;
  permission.was_requested = false;
  check_product("few rows", usual(kE4M3, 2, false), usual(kE4M3, 64, true));
  check_product("two wide operands", usual(kF32, 70, false), usual(kF32, 64, true));
  require(!permission.was_requested, "the tiles were requested without need");
  permission.is_given = false;
  for (const Format& format : {kE4M3, kS8}) {
    for (const int64_t m : {16, 200}) {
      check_product("refused tiles", usual(format, m, false), usual(format, 64, true));
    }
  }
  require(permission.was_requested, "the tiles were not requested");
  permission.is_given = true;
}

void test_on_twin(const jaxcoll::kernels::Path& path) {
  using namespace jaxcoll;
  const kernels::Path twin = twin_of(path);
  check::path = &twin;
  if (path.name == std::string("amx")) test_tile_permission();
  test_products(twin);
  check::require(!kernels::are_tiles_configured(), "the tiles were not released");
}
#endif

// Says how it ran, or is null if this CPU cannot run it.
const char* test_path(const jaxcoll::kernels::Path& path, bool wants_twin) {
  using namespace jaxcoll;
  check::require(set_vector_path(path.name) == path.is_usable, "the wrong paths are accepted");
  if (path.is_usable && !wants_twin) {
    test_natively(path);
    return "ok";
  }
#ifdef __x86_64__
  if (vector_paths().size() > 1) {  // the twins need AVX2
    test_on_twin(path);
    return "ok, on a twin";
  }
#endif
  return nullptr;
}

}  // namespace

int main(int count, char** arguments) {
  using namespace jaxcoll;
  flush_subnormals();
  std::string name;
  try {
    check::require(!set_vector_path("mmx"), "an unknown vector path was accepted");
    check::test_copies();
    check::is_brief = count > 1 && arguments[1] == std::string("--brief");
    std::vector<std::string> names(arguments + (check::is_brief ? 2 : 1), arguments + count);
    const bool wants_all = names.empty();
    for (const kernels::Path& path : kernels::all_paths()) {
      if (wants_all) names.emplace_back(path.name);
    }
    for (const std::string& given : names) {
      name = given.starts_with("twin-") ? given.substr(5) : given;
      const auto path = std::ranges::find(kernels::all_paths(), name, &kernels::Path::name);
      check::require(path != kernels::all_paths().end(), "this build has no such path");
      const char* const outcome = test_path(*path, name != given);
      check::require(outcome != nullptr || wants_all, "this CPU cannot run it");
      std::printf("%s: %s\n", path->name, outcome != nullptr ? outcome : "skipped on this CPU");
    }
  } catch (const std::exception& error) {
    std::fprintf(stderr, "FAILED on the %s path: %s\n", name.c_str(), error.what());
    return 1;
  }
  return 0;
}
