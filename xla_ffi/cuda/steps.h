// A step of any kind.
#pragma once

#include <tuple>
#include <variant>

#include "cuda/all_ops.h"  // CMake makes it: it includes every header in ops/
#include "cuda/planner.h"

namespace jaxcoll::gpu {

// Never called; only their types are used.
template <typename... Requests>
auto kinds_of_step(const std::variant<Requests...>&)
    -> decltype(std::tuple_cat(std::declval<typename StepsOf<Requests>::List>()...));

template <typename... Kinds>
std::variant<Fill, Idle, Begin, Kinds...> common_or_one_of(const std::tuple<Kinds...>&);

using Step = decltype(common_or_one_of(kinds_of_step(std::declval<Request>())));

}  // namespace jaxcoll::gpu
