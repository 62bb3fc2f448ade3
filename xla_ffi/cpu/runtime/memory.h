// How much memory is left, so that a shortage is an error rather than the OOM killer.
#pragma once

#include <cstddef>
#include <string>

namespace jaxcoll {

// The least that the host and this process's control groups leave. `root` holds proc and sys.
size_t available_memory(const std::string& root = "");

// Throws unless `bytes` more are available.
void require_memory(size_t bytes);

}  // namespace jaxcoll
