// The CPU back end: starts an op, and hands it to the runtime if it has to wait.
#include "cpu/ops/ops.h"
#include "cpu/runtime/engine.h"
#include "cpu/runtime/workers.h"
#include "handlers/entry.h"

namespace jaxcoll {
namespace {

struct CpuInstance : Instance {
  explicit CpuInstance(Attributes attributes)
      : site(std::move(attributes.placement)), params(std::move(attributes.params)) {}

  Site site;
  std::vector<int64_t> params;
  std::atomic<int> cores_alone{0};  // 0: not asked yet
};

// A call without a group waits for nobody, and is no part of a launch's bookkeeping.
XLA_FFI_Error* execute_alone(const Target& target, const Frame& frame, CpuInstance& instance) {
  if (World::is_forked()) World::get();  // throws
  if (instance.cores_alone == 0) {
    instance.cores_alone = cores_for_each_of(frame.integer("launch_devices", 1));
  }
  try {
    run_request_alone(decode(target, frame, instance.params, 1), instance.cores_alone);
  } catch (const std::exception& error) {
    throw Error(cat(instance.site.placement().name, ": ", error.what()));
  }
  return nullptr;
}

}  // namespace

std::unique_ptr<Instance> instantiate(Attributes attributes) {
  return std::make_unique<CpuInstance>(std::move(attributes));
}

XLA_FFI_Error* execute(const Target& target, const Frame& frame) {
  World::get();  // throws in a forked child
  auto& instance = static_cast<CpuInstance&>(frame.instance());
  if (instance.site.placement().devices.empty()) return execute_alone(target, frame, instance);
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
