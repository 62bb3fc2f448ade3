// Raises an error that depends on traced values.
#pragma once

#include "cuda/device/watch.h"
#include "cuda/planner.h"

namespace jaxcoll::gpu {

// Fails the launch if values[0] is not zero, or if there are no values.
struct Raise {
  const int32_t* values;
  size_t count;
  int32_t* zero;
};

template <>
struct StepsOf<Check> : Steps<Raise> {};

template <typename Team>
JAXCOLL_DEVICE void perform(const Team& team, const Call& call, const Raise& step) {
  if (team.lane != 0) return;
  if (step.count > 0 && step.values[0] == 0) {
    *step.zero = 0;
    return;
  }
  Cause cause{Why::kText};
  for (size_t i = 1; i < step.count && i <= kCauseValues; ++i) cause.values[i - 1] = step.values[i];
  fail(call, cause);
}

inline void plan_op(const Planner& planner, const Check& request) {
  planner.launch(Raise{request.values.data(), request.values.size(), request.zero}, 1);
}

}  // namespace jaxcoll::gpu
