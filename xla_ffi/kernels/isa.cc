#include "kernels/isa.h"

namespace jaxcoll {

std::string_view vector_path() { return "portable"; }

bool set_vector_path(std::string_view name) { return name == "portable"; }

}  // namespace jaxcoll
