// The words for what a kernel reports.
#pragma once

#include <optional>
#include <string>

#include "cuda/state.h"

namespace jaxcoll::gpu {

// Text that does not fit is cut short.
void set_text(Call& call, const std::string& name, const std::string& detail);

// What a kernel has reported, if anything, like "psum on rank 1: timed out ...".
std::optional<std::string> read_report(Failure& report);
void clear_report(Failure& report);

}  // namespace jaxcoll::gpu
