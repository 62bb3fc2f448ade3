// Reads and checks the calls of the matmuls.
#pragma once

#include "handlers/reader.h"

namespace jaxcoll {

Request read_matmul(Reader& in);
Request read_v1_matmul_reduce_scatter(Reader& in);
Request read_v1_all_gather_matmul(Reader& in);
Request read_ragged_dot(Reader& in);

}  // namespace jaxcoll
