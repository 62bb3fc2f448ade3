// The CPU back end: starts an op, and hands it to the runtime if it has to wait.
#include "cpu/ops/ops.h"
#include "cpu/runtime/engine.h"
#include "handlers/entry.h"

namespace jaxcoll {
namespace {

struct CpuInstance : Instance {
  explicit CpuInstance(Attributes attributes)
      : site(std::move(attributes.placement)), params(std::move(attributes.params)) {}

  Site site;
  std::vector<int64_t> params;
};

}  // namespace

std::unique_ptr<Instance> instantiate(Attributes attributes) {
  return std::make_unique<CpuInstance>(std::move(attributes));
}

XLA_FFI_Error* execute(const Target& target, const Frame& frame) {
  World::get();  // throws in a forked child
  auto& instance = static_cast<CpuInstance&>(frame.instance());
  auto call = std::make_unique<Call>(instance.site, frame.device_ordinal(), *frame.position(),
                                     frame.run_id(), frame.hash_shapes());
  const auto op = [&](Call& started) {
    return run_request(started, decode(target, frame, instance.params, started.group.size()));
  };
  call->start(std::ref(op));
  if (call->is_done()) {
    const std::optional<std::string>& error = call->error();
    return error ? frame.error(*error) : nullptr;
  }
  if (call->watch().is_collective()) call->operands = frame.describe_arguments();
  park(std::move(call), frame.defer());
  return nullptr;
}

}  // namespace jaxcoll
