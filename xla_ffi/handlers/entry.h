// The functions that XLA calls. Each extension module links one back end under them.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "handlers/decode.h"

namespace jaxcoll {

// Each target's name and handler, which serves all stages.
using Handlers = std::vector<std::pair<const char*, XLA_FFI_Handler*>>;

// Those of the ops.
Handlers handlers();

// Defined by the back end. The first two may throw.
std::unique_ptr<Instance> instantiate(Attributes attributes);
XLA_FFI_Error* execute(const Target& target, const Frame& frame);
extern const XLA_FFI_Handler_Traits kOpTraits;
// Those of the calls that the compiler pass adds. No stored program has them.
Handlers pass_handlers();

// Answers one call from XLA, at any stage.
template <typename Instantiate, typename Execute>
XLA_FFI_Error* handle(const Frame& frame, const Instantiate& make, const Execute& run,
                      XLA_FFI_Handler_Traits traits = 0) {
  try {
    if (frame.answer_metadata(traits)) return nullptr;
    if (frame.raw()->stage != XLA_FFI_ExecutionStage_INSTANTIATE) return run(frame);
    frame.set_instance(make(frame.attributes()));
    return nullptr;
  } catch (const std::exception& error) {
    return frame.error(cat("jaxcoll: ", error.what()));
  }
}

}  // namespace jaxcoll
