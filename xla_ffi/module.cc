// The bindings of jaxcoll._native.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "cpu/runtime/buffers.h"
#include "cpu/runtime/engine.h"
#include "handlers/entry.h"
#include "kernels/paths.h"

namespace nb = nanobind;

namespace jaxcoll {
namespace {

using Unlocked = nb::call_guard<nb::gil_scoped_release>;
using AddressTuple = std::tuple<int, int, std::map<int, uint64_t>>;

void bind_setup(nb::module_& module) {
  module.attr("PROTOCOL_VERSION") = kProtocolVersion;
  module.attr("MAX_RANKS") = kMaxRanks;
  module.attr("CHANNELS") = kChannels;
  module.attr("MAX_PENDING") = kMaxPending;
  module.attr("MAX_BYTES_IN_FLIGHT") = kMaxBytesInFlight;
  module.attr("STAGING_BYTES") = kStagingBytes;
  module.def("targets", [] {
    nb::dict targets;
    for (const auto& [name, handler] : handlers()) {
      targets[name] = nb::capsule(reinterpret_cast<void*>(handler));
    }
    return targets;
  });
  module.def("configure", [](double timeout, int threads, bool direct_reads) {
    settings.timeout = timeout;
    settings.threads = threads;
    settings.direct_reads = direct_reads;
  });
  module.def("vector_paths", vector_paths);
  module.def("vector_path", vector_path);
  module.def("set_vector_path", set_vector_path);
  module.def("restart_ordinals", restart_ordinals);
}

void bind_processes(nb::module_& module) {
  module.def("publish", [](int process, const std::vector<int>& devices) {
    const Address address = World::get().publish(process, devices);
    return AddressTuple{address.pid, address.fd, address.endpoints};
  });
  module.def("connect", [](int process, int pid, int fd, const std::map<int, uint64_t>& endpoints) {
    World::get().connect(process, {pid, fd, endpoints});
  });
  module.def("obituary", [](int process) { return World::get().process(process).obituary(); });
  module.def("begin_exit", begin_exit);
  module.def("end_exit", end_exit, Unlocked());
}

void bind_buffers(nb::module_& module) {
  module.def("allocate_blocks", allocate_blocks, Unlocked());
  module.def("discard_blocks", discard_blocks, Unlocked());
  module.def("register_buffer", register_buffer);
  module.def("free_buffer", free_buffer, Unlocked());
  module.def("read_buffer",
             [](int32_t id, int device, const nb::ndarray<uint8_t, nb::c_contig>& to) {
               const nb::gil_scoped_release unlocked;
               read_buffer(id, device, reinterpret_cast<std::byte*>(to.data()), to.size());
             });
}

}  // namespace
}  // namespace jaxcoll

NB_MODULE(_native, module) {
  jaxcoll::bind_setup(module);
  jaxcoll::bind_processes(module);
  jaxcoll::bind_buffers(module);
}
