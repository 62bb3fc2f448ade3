// The functions that XLA calls. Each extension module links one back end under them.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "handlers/decode.h"

namespace jaxcoll {

// Defined by the back end. Either may throw.
std::unique_ptr<Instance> instantiate(Attributes attributes);
XLA_FFI_Error* execute(const Target& target, const Frame& frame);

// Each target's name and handler, which serves all stages.
std::vector<std::pair<const char*, XLA_FFI_Handler*>> handlers();

}  // namespace jaxcoll
