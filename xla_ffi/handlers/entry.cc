#include "handlers/entry.h"

namespace jaxcoll {
namespace {

template <size_t kIndex>
XLA_FFI_Error* handle_op(XLA_FFI_CallFrame* raw) {
  return handle(
      Frame(raw), instantiate, [](const Frame& frame) { return execute(kTargets[kIndex], frame); },
      kOpTraits);
}

template <size_t... kIndex>
Handlers list(std::index_sequence<kIndex...>) {
  return {{kTargets[kIndex].name, handle_op<kIndex>}...};
}

}  // namespace

Handlers handlers() { return list(std::make_index_sequence<kTargetCount>()); }

}  // namespace jaxcoll
