#include "handlers/entry.h"

namespace jaxcoll {
namespace {

XLA_FFI_Error* handle(const Target& target, const Frame& frame) {
  try {
    if (frame.answer_metadata()) return nullptr;
    if (frame.raw()->stage != XLA_FFI_ExecutionStage_INSTANTIATE) return execute(target, frame);
    frame.set_instance(instantiate(frame.attributes()));
    return nullptr;
  } catch (const std::exception& error) {
    return frame.error(cat("jaxcoll: ", error.what()));
  }
}

template <size_t... kIndex>
std::vector<std::pair<const char*, XLA_FFI_Handler*>> list(std::index_sequence<kIndex...>) {
  return {{kTargets[kIndex].name,
           +[](XLA_FFI_CallFrame* frame) { return handle(kTargets[kIndex], Frame(frame)); }}...};
}

}  // namespace

std::vector<std::pair<const char*, XLA_FFI_Handler*>> handlers() {
  return list(std::make_index_sequence<kTargetCount>());
}

}  // namespace jaxcoll
