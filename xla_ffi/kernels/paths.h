// Which build of the kernels runs.
#pragma once

#include <string_view>
#include <vector>

namespace jaxcoll {

// Those of "avx512bf16", "avx512", "avx2" and "portable" that the CPU has, fastest first.
std::vector<std::string_view> vector_paths();

// Starts as the fastest.
std::string_view vector_path();

// False, with nothing changed, if `name` is not among vector_paths().
bool set_vector_path(std::string_view name);

}  // namespace jaxcoll
