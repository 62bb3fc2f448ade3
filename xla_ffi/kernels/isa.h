// Which build of the kernels runs.
#pragma once

#include <string_view>

namespace jaxcoll {

// "avx2" or "portable". Starts as the best that the CPU has.
std::string_view vector_path();

// False, with nothing changed, if `name` is unknown or the CPU lacks it.
bool set_vector_path(std::string_view name);

}  // namespace jaxcoll
