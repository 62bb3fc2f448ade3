// Handlers in the form that jax.ffi registers.
#pragma once

#include <nanobind/nanobind.h>

#include "handlers/entry.h"

namespace jaxcoll {

inline auto as_capsules(const Handlers& handlers) {
  nanobind::typed<nanobind::dict, nanobind::str, nanobind::object> capsules;
  for (const auto& [name, handler] : handlers) {
    capsules[name] = nanobind::capsule(reinterpret_cast<void*>(handler));
  }
  return capsules;
}

}  // namespace jaxcoll
